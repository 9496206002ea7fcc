# Centred PCA by irlba or RSpectra. r_pca in decompositions.py writes the input to the working folder and reads the rest.
arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]
shape <- as.integer(arguments[2:3])
n_entries <- as.integer(arguments[4])
k <- as.integer(arguments[5])
tol <- as.numeric(arguments[6])
suppressPackageStartupMessages({
  library(Matrix)
  library(package, character.only = TRUE)
})

X <- new("dgCMatrix",
  Dim = shape,
  p = readBin("indptr", "integer", shape[2] + 1),
  i = readBin("indices", "integer", n_entries),
  x = readBin("data", "double", n_entries)
)
set.seed(0)
invisible(gc())
cat("5", file = "/proc/self/clear_refs") # resets the peak of resident memory
writeLines(readLines("/proc/self/status"), "before")
seconds <- system.time({
  fit <- switch(package,
    irlba = irlba(X, k, center = colMeans(X), tol = tol),
    RSpectra = svds(X, k, opts = list(center = TRUE, tol = tol))
  )
  scores <- fit$u * rep(fit$d, each = nrow(X))
})[["elapsed"]]
writeLines(readLines("/proc/self/status"), "after")
writeBin(c(seconds, fit$d, fit$v, scores), "result")
