"""PCA of a matrix with unknown entries: ``x[i, j] = m[j] + s[i] @ a[j] + noise``, fitted where x is observed.

Throughout, a row is ``z = (1, s)`` and a column is ``b = (m, a)``, so that an entry is ``z @ b``. Their common length,
one more than the number of components, is called ``size``.
"""
