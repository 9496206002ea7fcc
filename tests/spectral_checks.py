"""Independent answers for the spectral solvers: dense LAPACK and true residuals."""

import numpy as np
import scipy.sparse

import dimfold

EPS = np.finfo(np.float64).eps
# Naming max_iter makes svd and eigh iterate, however small the matrix.
ROUTES = {"auto": {}, "lanczos": {"max_iter": 5000}}
SOLVERS = ["lanczos", "covariance"]


def dense(A):
    array = A.toarray() if scipy.sparse.issparse(A) else np.asarray(A)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def orthonormal(rng, n, k, is_complex=False):
    block = rng.standard_normal((n, k))
    return np.linalg.qr(block + 1j * rng.standard_normal((n, k)) if is_complex else block)[0]


def with_spectrum(rng, shape, values, is_complex=False):
    U, V = (orthonormal(rng, n, len(values), is_complex) for n in shape)
    return (U * values) @ V.conj().T


def laplacian(n, ring):
    edges = scipy.sparse.eye_array(n, k=1) + ring * scipy.sparse.eye_array(n, k=n - 1)
    adjacency = edges + edges.T
    return (scipy.sparse.diags_array(adjacency.sum(axis=1)) - adjacency).tocsr()


def assert_orthonormal(columns):
    columns, eps = dense(columns), np.finfo(columns.dtype).eps
    np.testing.assert_allclose(columns.conj().T @ columns, np.eye(columns.shape[1]), atol=max(1e-9, 10 * eps))


def assert_triplets(A, result, expected=None, which="largest", tol=1e-6, norm=None):
    """``result`` keeps the promise for ``A``: both residuals, orthonormal vectors, and no value missed."""
    u, s, vt = (dense(part) for part in result)
    if expected is None:
        spectrum = np.linalg.svd(dense(A), compute_uv=False)
        expected, norm = spectrum[: len(s)] if which == "largest" else spectrum[-len(s) :], norm or spectrum[0]
    norm = norm or expected[0] or 1
    allowed = (tol * s) / norm + max(1000 * EPS, 4 * np.finfo(result.s.dtype).eps)
    assert (np.linalg.norm((A @ vt.conj().T - u * s) / norm, axis=0) <= allowed).all()
    assert (np.linalg.norm((A.conj().T @ u - vt.conj().T * s) / norm, axis=0) <= allowed).all()
    assert (np.abs(s - expected) / norm <= 2 * allowed).all()
    assert_orthonormal(result.u)
    assert_orthonormal(result.vt.T)


def assert_eigenpairs(A, result, which="largest", tol=1e-6, spectrum=None):
    values, vectors = dense(result[0]), dense(result[1])
    spectrum = np.linalg.eigvalsh(dense(A))[::-1] if spectrum is None else spectrum
    norm, k = np.abs(spectrum).max() or 1, len(values)
    allowed = tol * np.abs(values) / norm + max(1000 * EPS, 8 * np.finfo(result[0].dtype).eps)
    assert (np.linalg.norm((A @ vectors - vectors * values) / norm, axis=0) <= allowed).all()
    if which == "magnitude":
        values, spectrum = np.abs(values), np.sort(np.abs(spectrum))[::-1]
    assert (np.abs(values - (spectrum[-k:] if which == "smallest" else spectrum[:k])) / norm <= 2 * allowed).all()
    assert_orthonormal(result[1])


def reference_pca(X, k, scale=False):
    """Singular values, components with dimfold's signs, scores and shares of variance, by dense LAPACK."""
    A = dense(X) - dense(X).mean(axis=0)
    if scale:
        deviations = A.std(axis=0, ddof=1)
        A /= np.where(deviations > 1e-12, deviations, 1)
    _, s, vt = np.linalg.svd(A, full_matrices=False)
    vt = vt[:k]
    leaders = (np.abs(vt) >= 0.999 * np.abs(vt).max(axis=1, keepdims=True)).argmax(axis=1)
    vt = vt * np.sign(vt[np.arange(k), leaders])[:, None]
    return s[:k], vt, A @ vt.T, s[:k] ** 2 / (s**2).sum()


def assert_pca_matches(X, reference, k, atol=1e-6, **options):
    s, vt, scores, shares = reference_pca(reference, k, options.get("scale", False))
    pca = dimfold.PCA(k, **{"tol": 1e-10, **options})
    np.testing.assert_allclose(pca.fit_transform(X), scores, atol=atol * s[0])
    np.testing.assert_allclose(pca.transform(X), scores, atol=atol * s[0])
    np.testing.assert_allclose(pca.singular_values_, s, rtol=atol)
    np.testing.assert_allclose(pca.components_, vt, atol=atol)
    np.testing.assert_allclose(pca.explained_variance_ratio_, shares, rtol=atol)
    return pca
