"""From raw text to a classifier: python examples/classify_text.py TRAIN.tsv TEST.tsv [-k 200]

Each file has a header row, then a label, a tab and a text on each line. It may be gzipped. The texts become counts of
words and word pairs, then TF-IDF, then k components that are fitted on the training set alone.
"""

import argparse
import csv
import time

import pandas as pd
import sklearn.decomposition
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

import dimfold


def read(path):
    table = pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, dtype=str, keep_default_na=False)
    return table.iloc[:, 1], table.iloc[:, 0]


def main(train_path, test_path, k):
    (train_texts, train_labels), (test_texts, test_labels) = read(train_path), read(test_path)
    tfidf = make_pipeline(CountVectorizer(ngram_range=(1, 2)), TfidfTransformer(sublinear_tf=True))
    train, test = tfidf.fit_transform(train_texts), tfidf.transform(test_texts)
    print(f"{train.shape[0]:,} training texts, {test.shape[0]:,} test texts, {train.shape[1]:,} features")

    reducers = {
        "dimfold TruncatedSVD": dimfold.TruncatedSVD(k),
        "scikit-learn TruncatedSVD": sklearn.decomposition.TruncatedSVD(k, random_state=0),
        "dimfold RandomProjection": dimfold.RandomProjection(k, random_state=0),
    }
    print(f"{'':28}{'seconds':>8}{'accuracy':>10}")
    for name, reducer in reducers.items():
        start = time.perf_counter()
        reduced_train, reduced_test = reducer.fit_transform(train), reducer.transform(test)
        seconds = time.perf_counter() - start
        classifier = make_pipeline(Normalizer(), RidgeClassifier()).fit(reduced_train, train_labels)
        print(f"{name:28}{seconds:8.2f}{classifier.score(reduced_test, test_labels):10.1%}")
    print("The first run on a machine includes compilation.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", metavar="TRAIN.tsv")
    parser.add_argument("test", metavar="TEST.tsv")
    parser.add_argument("-k", type=int, default=200, help="number of components (default: 200)")
    arguments = parser.parse_args()
    main(arguments.train, arguments.test, arguments.k)
