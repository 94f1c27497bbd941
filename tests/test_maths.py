import random
import re
import subprocess
import sys
from fractions import Fraction

import pytest

from areal_hex.rewards.maths import formulas, score

# A reference, then after ✓ the answers that earn 1, and after ✗ those that earn 0.
KINDS = r"""
7 ✓ 7.0 ¦ +7 ¦ 07 ¦ \text{7} ¦ seven ¦ x = 7 ¦ 3 + 4 = 7 ¦ \frac{14}{2} ¦ \sqrt{49} ¦ ７ ¦ \mathbf{7}
7 ✗ (8-1) \times 1 ¦ \frac{13}{2}+\frac12 ¦ -7 ¦ 7.0000001 ¦ 3 + 4 ¦ 7x ¦ 7\sqrt(2) ¦ \pm 7 ¦ x > 7 ¦ 7! ¦ 7 million ¦ 7 squared ¦ 1 7 ¦ 7^2
7 ✗ 7 or 8 ¦ 8, 7 ¦ 7 \text{ or more} ¦ \text{not } 7 ¦ 8 \approx 7 ¦ (7, 7) ¦ x \ne 7 ¦ 7 \text{ maybe}
5 ✓ \log_2 32 ¦ \lfloor 5.5 \rfloor ¦ |-5| ¦ \ln e^5 ¦ \binom{5}{1} ¦ 10\sin 30^\circ ✗ 2(3) ¦ 5i
0 ✓ \sin\pi ¦ -0 ¦ \sqrt2\sqrt2 - 2 ✗ 10^{-200} ¦ e^{-1000} ¦ \emptyset ¦ 0/0
-2 ✓ \sqrt[3]{-8} ¦ −2 ¦ 2i^2 ✗ \sqrt{-4}
\frac{1}{2004!} ✓ \frac{2005}{2005!} ✗ \frac{1}{2006!} ¦ 0
2^{2024}-1 ✓ 4^{1012}-1 ✗ 2^{2024} ¦ 2^{2024}+1
2 \times 10^{-10} ✓ 2e-10 ¦ 0.0000000002 ¦ 2 × 10^(-10) ¦ 2·10⁻¹⁰ ✗ 2e-11 ¦ 0 ¦ 3 \times 10^{-10}
1234567 ✓ 1,234,567 ¦ 1{,}234{,}567 ¦ 1,\!234,\!567 ¦ 1 234 567 ¦ \$1,234,567.00 ✗ 1,234 ¦ 1.234567
1,000 ✓ 1000 ¦ 10^3 ¦ 1 thousand ✗ 0, 1 ¦ 1
\frac52 ✓ 2\frac12 ¦ 2 1/2 ¦ 2½ ¦ 2.5 ¦ \dfrac{5}{2} ¦ {5 \over 2} ¦ 2{,}5 ✗ 2 \cdot \frac12 ¦ 21/2
-1\frac{1}{2} ✓ -1.5 ✗ -0.5
\frac16 ✓ 0.1\overline{6} ¦ 0.1\dot{6} ¦ 0.1(6) ¦ 0.166667 ✗ 0.\overline{16} ¦ 0.17 ¦ 0.1667 ¦ 0.166666
21.93 ✓ 21\frac{13}{14} ¦ 21.930 ✗ 21.9 ¦ 22 ¦ 21.931 ¦ 21\frac{11}{12}
0.33 ✗ \frac13
\sqrt2 \approx 1.41 ✓ \sqrt{2} ¦ 1.41 ¦ \frac{2}{\sqrt2} \approx 1.414 ✗ 1.4 ¦ 1.42
1-\frac{1}{\mathrm{e}} ✓ \frac{e-1}{e} ¦ 1 - e^{-1} ✗ 1+\frac{1}{\mathrm{e}}
2\sqrt{3} ✓ \sqrt{12} ¦ 2√3 ¦ 2*sqrt(3) ¦ 12^{1/2} ✗ 3\sqrt2 ¦ 3.46 ¦ 2
6-5i ✓ -5i+6 ¦ \frac{5+6i}{i} ✗ 6+5i ¦ 6
(a+5)(b+2) ✓ ab+2a+5b+10 ✗ (a+2)(b+5) ¦ (x+5)(y+2)
\frac{1}{\sqrt{n}} ✓ \sqrt{1/n} ¦ n^{-1/2} ✗ \frac{1}{\sqrt{m}}
|x| ✓ \sqrt{x^2} ✗ x ¦ -x
\lfloor n/2 \rfloor ✓ \lceil \frac{n-1}{2} \rceil ✗ n/2 ¦ \lceil n/2 \rceil
\frac{n(n-1)}{2} ✓ \binom n2 ¦ C_n^2 ¦ \frac{n!}{2(n-2)!} ✗ \binom{n+1}{2}
\sec^2 x ✓ 1+\tan^2(x) ✗ \tan^2 x ¦ \sec x^2
3R^2 ✓ R^2 \cdot 3 ✗ 3r^2
\sum_{k=0}^{n-1} F_k ✓ \sum_{k=0}^{n - 1} F_{k} ✗ \sum_{k=0}^{n-2} F_k
1,-2 ✓ -2, 1 ¦ \{1, -2\} ¦ x=1 \text{ or } x=-2 ¦ x_1=-2, x_2=1 ¦ 1 and -2 ¦ x \in \{-2, 1\} ¦ 1; -2
1,-2 ✗ 1 ¦ 1, -2, 3 ¦ 1, 2 ¦ (1,-2) ¦ 1, 1, -2
n=2, 3, 4 ✓ 4, 3, 2 ✗ n=1, 2, 3 ¦ 4
100,200 ✓ 200, 100 ¦ 100200 ✗ 100
1 \pm \sqrt{19} ✓ 1-\sqrt{19}, 1+\sqrt{19} ¦ x = 1 ± √19 ✗ 1+\sqrt{19} ¦ -1 \pm \sqrt{19}
1, 2, \ldots, n ✓ 1,2,...,n ✗ 1, 3, \ldots, 2n-1 ¦ 1, \ldots, 2, n
\emptyset ✓ \text{no solution} ¦ \varnothing ¦ \{\} ✗ 0 ¦ (2, 1)
(1,2) ✓ \left(1, 2.0\right) ¦ x=1, y=2 ¦ y=2, x=1 ¦ (x,y)=(1,2) ¦ 1<x<2 ¦ P = (1, 2)
(1,2) ✗ (2,1) ¦ [1,2] ¦ (1,2] ¦ 1, 2 ¦ x=2, y=1 ¦ (1,2,3) ¦ 1 \le x < 2 ¦ \{1,2\}
(1,100) ✗ 1100
x=1, y=2 ✓ y=2 \text{ and } x=1 ¦ (1,2) ¦ 1, 2 ¦ \begin{cases}x=1\\y=2\end{cases} ✗ 2, 1 ¦ y=1, x=2 ¦ 2
(1,2),(3,4) ✓ \{(3,4),(1,2)\} ¦ x=1,y=2 or x=3,y=4 ¦ (a,b)=(3,4),(1,2) ✗ (1,4),(3,2) ¦ (1,2)
(3,2),(-3,2),(3,-2),(-3,-2) ✓ (\pm3,\pm2) ✗ (\pm3,\mp2) ¦ (\pm3,2)
a \leqslant 2 ✓ (-\infty,2] ¦ 2 \ge a ¦ a \in (-∞, 2] ¦ a <= 2 ✗ a<2 ¦ 2 ¦ b \le 2 ¦ 2a \le 4 ¦ a \ge 2
(-\infty,1)\cup(2,+\infty) ✓ x<1 \text{ or } x>2 ¦ \mathbb{R}\setminus[1,2] ¦ (2,\infty)\cup(-\infty,1)
(-\infty,1)\cup(2,+\infty) ✗ x \le 1 \text{ or } x>2 ¦ (2,\infty) ¦ (1,2)
\{x \mid x<3, x\ne0\} ✓ (-\infty,0)\cup(0,3) ¦ x<3 \text{ and } x \neq 0 ✗ x<3
[0,1]\cup\{2\} ✓ 0\le x\le1 \text{ or } x=2 ✗ [0,2] ¦ [0,1]
x>1 ✓ (1,2]\cup(2,\infty) ✗ x>1 or x>2 ¦ x>0, x>1
\mathbb{R} ✓ (-\infty,\infty) ¦ \text{all real numbers} ✗ (0,\infty) ¦ \mathbb{R}^+
b<a<c ✓ c>a>b ¦ b, a, c ✗ a<b<c ¦ a, b, c ¦ b \le a < c
x+y>1 ✓ 2-2y<2x ✗ x+y<1 ¦ x+y \ge 1
2x+4y-3=0 ✓ y=-\frac12x+\frac34 ¦ 3=4y+2x ¦ -4x-8y+6=0 ✗ 2x+4y+3=0 ¦ 0 ¦ 0=0 ¦ x=x ¦ 2x+4y-3
y=\frac1x ✓ xy=1 ¦ \frac1x ¦ f(x)=x^{-1} ✗ x^2y^2=1 ¦ (xy-1)(y-x)=0
\frac{x^2}{4}+\frac{y^2}{3}=1 ✓ 3x^2+4y^2=12 ✗ \frac{x^2}{16}+\frac{y^2}{12}=1 ¦ 1
x=5 ✓ 5 ¦ x-5=0 ¦ \text{only } x = 5 ✗ y=5 ¦ 2x=10 ¦ x^2=25
y=\pm\frac34x ✓ 3x\pm4y=0 ✗ y=\frac34x
f(x)=x+c ✓ f(n)=n+C ¦ f(x)=x+k \text{ for some constant } k ¦ x+c ✗ f(x)=x ¦ f(x)=cx
f(x)=x, f(x)=-x ✓ f(x)=\pm x ¦ f(x)=-x \text{ or } f(x)=x \text{ for all } x\in\mathbb{R} ✗ f(x)=x
x=k\pi, k\in\mathbb{Z} ✓ n\pi ¦ \pi m \text{ where } m \text{ is an integer} ✗ 2k\pi ¦ k\pi, k\in\mathbb{N}
\begin{cases}1,&x>0\\0,&x\le0\end{cases} ✓ \begin{cases}0&\text{if }x\le0\\1&\text{if }0<x\end{cases}
\begin{cases}1,&x>0\\0,&x\le0\end{cases} ✗ \begin{cases}0,&x>0\\1,&x\le0\end{cases}
\begin{pmatrix}1/2\\3\end{pmatrix} ✓ (0.5,3) ¦ \langle\frac12,3\rangle ¦ \frac12\begin{bmatrix}1\\6\end{bmatrix}
\begin{pmatrix}1/2\\3\end{pmatrix} ✗ (3,0.5) ¦ \begin{pmatrix}1/2&3\end{pmatrix}
\begin{pmatrix}1&2\\3&4\end{pmatrix} ✓ \left[\begin{array}{cc}1&2\\3&4\\\end{array}\right] ¦ [[1,2],[3,4]]
\begin{pmatrix}1&2\\3&4\end{pmatrix} ✗ \begin{pmatrix}1&3\\2&4\end{pmatrix} ¦ (1,2,3,4)
3:4 ✓ \frac34 ¦ 6:8 ¦ 1:(4/3) ¦ 3 to 4 ✗ 4:3 ¦ 3, 4
1:2:3 ✓ 2:4:6 ✗ 1:3:2 ¦ 1:6 ¦ \frac16
4:30 \text{ p.m.} ✓ 4:30 PM ¦ 16:30 ¦ 4:30 ✗ 4:30 am ¦ 2:15 pm ¦ 4:03
12:00 ✗ 1:00 ¦ 0
15\mbox{ cm}^2 ✓ 15 ¦ 15 square centimeters ¦ 15cm² ¦ 1500 \text{ mm}^2 ✗ 15 cm ¦ 15\text{ m}^2 ¦ 225
2.5\,\mathrm{m} ✓ 250 cm ¦ 2.5 meters ¦ 2.5 m ✗ 2.5 km ¦ 2.5\text{ s} ¦ 250
36 km/h ✓ 10\text{ m/s} ¦ 36 kilometers per hour ✗ 36 mph
18 apples ✓ 18 ¦ 18 \text{ red apples} ✗ 18 pears
\$0.50 ✓ 0.5 ¦ 50 cents ¦ $0.50 ✗ 0.5 cents ¦ 50
30^\circ ✓ 30 ¦ 30° ¦ 30 degrees ¦ \frac{\pi}{6} ¦ \angle B = 30^{\circ} ✗ \frac{\pi}{3} ¦ 30\% ¦ 30\pi
22.5^\circ ✓ 22^\circ 30' ✗ 22^\circ 5'
25\% ✓ 25 ¦ 0.25 ¦ \frac14 ¦ 25 percent ✗ 0.25\% ¦ 2500 ¦ 2.5
15th day ✓ 15 ¦ 15^{\text{th}} ✗ 16th day
52_8 ✓ 52_{8} ¦ 52 ¦ 52₈ ¦ 52 base 8 ✗ 52_9 ¦ 42
\text{(C)} ✓ C ¦ c ¦ \textbf{(C)}\ 12 ¦ C. 12 ¦ option C ✗ B ¦ (C) or (D) ¦ (C) (D) ¦ CD ¦ (C) 1 (D) 2
\textbf{(B)}\ 12 ✓ B ¦ 12 ¦ (B) 12 ✗ (B) 13 ¦ (A) 12
\text{east} ✓ East ¦ \textbf{the east} ✗ seat ¦ east or west ¦ not east ¦ northeast
Yes ✓ \text{yes} ¦ Yes, it is possible ✗ No ¦ yes or no ¦ Yes, or maybe no
\frac12 ✓ \frac12 \text{ or } 0.5 ¦ \sin x = \frac12 ¦ a+b=0.5 ¦ 0.5 = p ✗ x+y=\frac12 ¦ 1/2 or 0.6
mn-m ✓ m(n-1) ✗ mnm ¦ mn - m \text{ when n is even}
{x}^{2}-{y} ✓ -y+x^2 ¦ {x^2}-y ✗ x^2-{y}^2 ¦ {}
e ✓ \exp(1) ¦ {e} ✗ 1{} ¦ {{}}
f'(x)=3 m ✓ m \cdot 3 ¦ \frac{dy}{dx}=3m ✗ 3m^2
e^x+C ✓ c+\exp(x) ✗ e^x ¦ e^x+x
\lg 2 + \operatorname{tg}\eta ✓ \tan\eta+\log_{10}2 ✗ \tan\eta+\ln 2
\sqrt\frac12 ✓ \frac{\sqrt2}{2} ✗ \frac12
n \ge 3 ✓ \text{all integers } n \geq 3 ¦ \text{for all } n \ge 3 ✗ \text{all odd } n \ge 3
y^2=4x \ (x\ne0) ✓ 4x=y^2 \text{ for } x \neq 0 ✗ y^2=4x ¦ y^2=4x, x>0
f \equiv 0 ✓ f(x)=0 ✗ f \equiv 1
(1) 3; (2) 5 ✓ 3, 5 ¦ a) 3 b) 5 ✗ 3, 10 ¦ 5, 3
A(1,2) ✓ (1, 2) ✗ A(2,1)
0.75 ✓ \frac34 \text{ (or } 75\%) ✗ \frac34 \text{ (or } 70\%)
2e-1 ✓ -1+2e ✗ 0.2
\frac{x}{2}+1 ✓ 1/2x + 1 ✗ \frac{1}{2x}+1
\log_23 ✓ \frac{\ln3}{\ln2} ¦ \log_{2}{3} ✗ \log_3 2
\vec{a}+\frac12\overrightarrow{BC} ✓ \frac{\vec{BC}}{2}+\vec a ✗ \vec{a}+\frac12\overrightarrow{CB}
n \equiv 1 \pmod{3} ✓ n\equiv1 \text{ (mod } 3) ¦ n ≡ -2 (mod 3) ¦ n=3k+1 ✗ n \equiv 1 \pmod{4} ¦ 1
(1,1,2) \text{ and its permutations} ✓ (2,1,1),(1,2,1),(1,1,2) ✗ (1,1,2) ¦ (2,1,1),(1,2,1)
7.5 hours ✓ 7 hours and 30 minutes ¦ 450 minutes ✗ 7 hours 50 minutes
4\% \text{ decrease} ✓ decreases by 4% ✗ increases by 4%
①③ ✓ 1, 3 ✗ 13 ¦ ①②③
2 ✓ two solutions ¦ 2 \text{ (metres)} ¦ Rs. 2 ✗ two thirds ¦ two hundred ¦ 2 \text{ (or more)}
\text{all odd integers} ✓ odd ¦ n \text{ is odd} ¦ any odd number ✗ even ¦ odd primes ¦ n is not odd
\text{max}=5, \text{min}=1 ✓ minimum is 1, maximum is 5 ✗ max = 1, min = 5
60 \mathrm{~km} / \mathrm{h} ✓ 60 ¦ 60km/h ✗ 60 m/s
3 \frac { 1 } { 2 } ✓ 3.5 ✗ 1.5
-1or3 ✓ 3, -1 ✗ 3
0,75 ✓ \frac34 ✗ 75
\frac13=33.3\% ✓ \frac13 ¦ 0.333... ✗ 0.3
\left[\frac{n}{20}\right] ✓ floor(n/20) ✗ \frac{n}{20} ¦ 0
\mathrm{C}_{2 n}^{n} ✓ \binom{2n}{n} ✗ \binom{2n}{2}
\pi r^2 ✓ r^2\pi=\pi r^2 ✗ \pi n^2
f(n)=an+b ✓ f(x)=mx+c \text{ for all } x \in \mathbb{Z}^+ ✗ f(n)=an ¦ f(n)=an+b \text{ for all even } n
\left\{\begin{array}{l}x=1 \\ y=2\end{array}\right. ✓ x=1; y=2 ¦ x=1 \quad y=2 ✗ x=1 or y=2
\frac{x-1}{2}=\frac{y}{3}=z ✓ \frac{x-1}2=y/3=z ✗ \frac{x-1}{2}=\frac{y}{5}=z
|x|>1 ✓ ]-\infty,-1[ \cup ]1,\infty[ ✗ x>1 ¦ |x|<1
x \ne 1 ✓ \text{all real numbers except } 1 ✗ \mathbb{R}
a>1, b<2 ✓ b<2 \text{ and } a>1 ✗ a>1 \text{ or } b<2
> ✓ \gt ✗ <
\begin{cases}1&n\text{ odd}\\2&n\text{ even}\end{cases} ✓ 2 for even n, 1 if n is odd ✗ 1, 2 ¦ 1 for even n, 2 for odd n
\text{There are no such integers.} ✓ \emptyset ¦ No ✗ 0 ¦ Yes
\text{second quadrant} ✓ Quadrant II ¦ 2 ✗ III
20\% \text{ profit} ✓ profit of 20% ✗ loss of 20%
ACD ✓ A, C, D ✗ AC
\text{(B)}\ (1,2) ✓ (1,2) ✗ (2,1)
"""  # noqa: E501


def cases(line):
    rest, _, wrong = line.partition(" ✗ ")
    reference, _, right = rest.partition(" ✓ ")
    return reference, *([a for a in answers.split(" ¦ ") if a] for answers in (right, wrong))


TABLE = [cases(line) for line in KINDS.strip().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(("reference", "right", "wrong"), TABLE, ids=[row[0] for row in TABLE])
def test_kinds_of_answer(reference, right, wrong):
    for form in ("So \\boxed{%s}.", "The answer is %s", "%s"):
        assert [a for a in [reference, *right, *wrong] if score(form % a, reference)] == [
            reference,
            *right,
        ], form


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("3 + 4 = 7", 1),
        ("The sum of 3 and 4 is 7.", 1),
        ("The answer is 7.\n\nTo add 3", 1),
        ("The answer is 7 because 3 + 4 is one more than 6.", 1),
        ("She has **7** apples after 2 days.", 1),
        ("**Step 1:** add.\n\n**Final Answer:** 7", 1),
        ("### Final Answer\n\\[\n7\n\\]", 1),
        ("Answer: She pays $7 for them.", 1),
        ("Answer: first add 3.\n#### 7", 1),
        ("#### 1. Add\nThat makes 7 apples, and we are done.", 1),
        ("Add 3.\r\nA: 7\r\n", 1),
        ("<answer>7</answer> in 2 steps", 1),
        ("In \\boxed{}, then: $\\boxed 7$", 1),
        ("\\boxed{7}, that is \\boxed{7.0}. The answer is 7.", 1),
        ("The answer is 8? No: \\boxed{7}. This answer is right for all 3 cases.", 1),
        ("<think>\\boxed{8}</think>\\boxed{7}", 1),
        ("\\boxed{8}</think>It is 7.", 1),
        ("", 0),
        ("3 + 4", 0),
        ("It is 17.", 0),
        ("It is not 7.", 0),
        ("It is negative 7.", 0),
        ("It is the square root of 7.", 0),
        ("It is more than 7.", 0),
        ("\\boxed{\\text{less than}: 7}", 0),
        ("7 is wrong, it is 8.", 0),
        ("<think>\\boxed{7}", 0),
        ("<think>\\boxed{7}</think>", 0),
        ("<think></think>\\boxed{7}<think>", 0),
        ("\\boxed{7", 0),
        ("\\boxed{8} \\boxed{7}", 0),
        ("\\boxed{7} \\boxed{8}", 0),
        ("$\\boxed{7}$ or 8", 0),
        ("\\boxed{7}. The final answer is 8.", 0),
        ("Answer: 8\nAnswer: 7", 0),
        ("The answer is 8 or 7.", 0),
        ("The answer is either 8 apples or 7 apples.", 0),
        ("It is 8, or maybe it is 7.", 0),
        ("It is **7** or 8.", 0),
        ("**8** **7**", 0),
        ("1 2 3 4 5 6 7", 0),
        ("It is one of 5, 6, 7", 0),
    ],
)
def test_the_final_answer(response, reward):
    assert score(response, "7") == reward


@pytest.mark.parametrize(
    ("response", "reference", "reward"),
    [
        ("\\boxed{2} and \\boxed{1}, so \\boxed{2}", "1, 2", 1),
        ("\\boxed{1}, \\boxed{2}, so \\boxed{1, 2}", "1, 2", 1),
        ("\\boxed{1}, \\boxed{2}, \\boxed{3}", "1, 2", 0),
        ("\\boxed{x=1}, \\boxed{y=1}", "(1, 1)", 1),
        ("The roots are $x=1$ and $x=2$.", "$2$,$1$", 1),
        ("The correct option is **B**.", "B", 1),
        ("So the function is even.", "\\text{even}", 1),
        ("\\boxed{0}", 0, 1),
        ("\\boxed{10^{-7}}", 1e-7, 1),
        ("\\boxed{1200}", "She sells 600 at $2.\n#### 1,200", 1),
        ("\\boxed{600}", "She sells 600 at $2.\n#### 1,200", 0),
        ("\\boxed{0.5}", "Halve $1$ to get $\\boxed{\\frac12}$.", 1),
        ("\\boxed{5}", ["\\boxed{4}", "\\boxed{5}"], 1),
        ("\\boxed{6}", ["\\boxed{4}", "\\boxed{5}"], 0),
        ("\\boxed{0.5}", "\frac{1}{2}", 1),
    ],
)
def test_references_and_parts(response, reference, reward):
    assert score(response, reference) == reward


@pytest.mark.parametrize("reference", [None, "", " ", [], "$$", "no mark " * 200])
def test_a_reference_without_an_answer_is_a_failure(reference):
    with pytest.raises(ValueError, match="reference"):
        score("7", reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        "9^{9^{9^{9}}}",
        "9^9^9^9",
        "(10^{9})!",
        "((9!)!)!",
        r"\binom{10^{18}}{10^{9}}",
        r"\sin(10^{10^{4}})",
        r"\exp(\exp(\exp(99)))",
        "1e999999999",
        "1/0",
        "(1," * 245 + "1" + ")" * 245,
        ",".join(f"{n}{sign}x" for n in range(9) for sign in ("±x±", "±x^2±")),
        "9" * 5000,
        "(" * 490 + "1" + ")" * 490,
        r"\pm 1" * 150,
        r"\boxed{" * 5000,
        "answer is " * 5000,
    ],
    ids=lambda answer: answer[:20],
)
def test_what_cannot_be_computed_earns_nothing(answer):
    assert score(f"\\boxed{{{answer}}}", ["7", "x+1", "(0,1]"]) == score(answer, "7") == 0


def test_the_parser_sees_none_of_a_responses_own_text(monkeypatch):
    shapes = []
    monkeypatch.setattr(formulas, "_tree", shapes.append)
    for answer in ("__import__('os').getpid()", r"\operatorname{eval}(1)", r"12\sqrt{q_{exit}}"):
        assert score(f"\\boxed{{{answer}}}", "7") == 0
    assert {shape.replace(" ", "") for shape in shapes} >= {r"\variable{v0}\sqrt{\variable{v1}}"}
    assert not any(word in shape for shape in shapes for word in ("import", "eval", "exit", "12"))


@pytest.mark.slow
def test_random_text_never_raises():
    chance = random.Random(0)
    pieces = re.findall(r"\\[a-z]+|\w+|.", KINDS.replace("¦", ""))
    for _ in range(400):
        start = chance.randrange(len(pieces))
        text = [chance.choice(pieces) if chance.random() < 0.2 else p for p in pieces[start:][:9]]
        assert score(f"\\boxed{{{''.join(text)}}}", chance.choice(TABLE)[0]) in (0, 1)


def test_lists_of_numbers_are_equal_just_when_their_values_are():
    chance = random.Random(0)

    def written(numbers):
        forms = ("{0}/{1}", "\\frac{{{0}}}{{{1}}}", "x = \\dfrac{{{0}}}{{{1}}}")
        factors = [chance.randint(1, 9) for _ in numbers]
        return chance.choice([", ", " or ", ";"]).join(
            chance.choice(forms).format(n.numerator * k, n.denominator * k)
            for n, k in zip(numbers, factors, strict=True)
        )

    for _ in range(100):
        size = chance.randint(1, 4)
        numbers = [Fraction(chance.randint(-99, 99), chance.randint(1, 99)) for _ in range(size)]
        near = [numbers[0] + Fraction(1, 10 ** chance.randint(1, 40)), *numbers[1:]]
        assert score(f"\\boxed{{{written(chance.sample(numbers, size))}}}", written(numbers)) == 1
        assert score(f"\\boxed{{{written(near)}}}", written(numbers)) == 0


def test_plain_numbers_need_no_sympy():
    check = (
        "assert score('It is 1/2.', '0.5') > score('3 + 4 = 8', 7) and 'sympy' not in sys.modules"
    )
    source = f"import sys; from areal_hex.rewards.maths import score; {check}"
    subprocess.run([sys.executable, "-c", source], check=True)
