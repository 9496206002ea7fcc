"""docs/generator.md, line by line, in plain Python. It shares nothing with dimfold."""

import math
import struct


def single(x):
    """Round to float32. One float64 operation on float32 numbers, rounded by this, is the float32 operation."""
    return struct.unpack("f", struct.pack("f", x))[0]


def splitmix(state, i):
    x = (state + (i + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB % 2**64
    return x ^ (x >> 31)


def key_of(seed, feature):
    return splitmix(splitmix(seed, 0), feature)


def word(key, i):
    high, low = divmod(key, 2**32)
    x = (low + i * 0x9E3779B9) % 2**32
    x = ((x ^ (x >> 16)) * 0x21F0AAAD + high) % 2**32
    x = (x ^ (x >> 15)) * 0x735A2D97 % 2**32
    return x ^ (x >> 15)


def sparse_row(key, D, z):
    row, start = {}, 0
    for b in range(z):
        width = D // z + (b < D % z)
        draw = word(key, b) if 256 * z < D else divmod(word(key, b // 2), 2**16)[1 - b % 2] * 2**16
        row[start + draw % 2**31 * width // 2**31] = (-1 if draw >= 2**31 else 1) / math.sqrt(z)
        start += width
    return row


def horner(x, coefficients, rounded):
    total = single(coefficients[0])
    for coefficient in coefficients[1:]:
        total = rounded(rounded(total * x) + single(coefficient))
    return total


def L(t, rounded=float):
    return rounded(horner(t, (0.2843238, -0.43856695, 0.5077601, -0.6654803, 0.9998348, -2), rounded) * t)


def G(x, rounded=float):
    m, h = x, 0
    while m < 181 / 256:
        m, h = 2 * m, h + 1
    return rounded(rounded(h * single(1.3862944)) + L(m - 1, rounded))


def signed(w):
    return single(w - 2**32 if w >= 2**31 else w)


def normal(key, c):
    t = signed(word(key, c - c % 2) | 1)
    r = math.copysign(single(math.sqrt(G(abs(t) / 2**31, single))), t)
    a = signed(word(key, c - c % 2 + 1)) / 2**31
    s = single(a * a)
    if c % 2 == 0:
        return single(r * horner(s, (-0.019163884, 0.25269777, -1.2335417, 1), single))
    return single(r * single(horner(s, (-0.0043330817, 0.07943433, -0.64589286, 1.570791), single) * a))


def unit_scale(seed, N, D, c):
    total = 0.0
    for first in range(0, N, 16384):
        run = 0.0
        for feature in range(first, min(first + 16384, N)):
            run += normal(key_of(seed, feature), c) ** 2
        total += run
    return math.sqrt(N / D / total) if total else 0.0


def signs_row(key, D, p):
    size = 1 / math.sqrt(p * D)
    if p == 1:
        return {c: -size if word(key, 16 * (c // 512) + c % 16) >> (31 - c // 16 % 32) & 1 else size for c in range(D)}
    if p >= 1 / 8:
        words = {c: word(key, c) for c in range(D)}
        return {c: -size if w >= 2**31 else size for c, w in words.items() if w % 2**31 < math.floor(p * 2**31)}
    row, c, j = {}, -1, 0
    while True:
        U = word(key, 2 * j) + 2**32 * word(key, 2 * j + 1)
        c += 1 + math.floor(G(((U >> 12) + 0.5) / 2**52) * (1 / L(-p)))
        if c >= D:
            return row
        row[c], j = -size if U % 2 else size, j + 1


def row(feature, *, kind, seed, n_components, n_features=None, nonzeros=None, density=None):
    """The non-zeros of a row of R, by column."""
    key, D = key_of(seed, feature), n_components
    if kind == "sparse":
        return sparse_row(key, D, nonzeros)
    if kind == "signs":
        return signs_row(key, D, density)
    if kind == "gaussian":
        return {c: normal(key, c) * (1 / math.sqrt(D)) for c in range(D)}
    return {c: normal(key, c) * unit_scale(seed, n_features, D, c) for c in range(D)}
