# A linear SVM for LIBSVM files; objective log makes it logistic regression.
model:
  task: classifier
  C: 1.0
  tol: 1.0e-3
