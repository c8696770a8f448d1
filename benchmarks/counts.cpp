// TMB's side of "series" and "lattice" in sparse_latents.py: Poisson counts around an AR(1) or a CAR.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_VECTOR(x);
  DATA_VECTOR(y);
  DATA_SPARSE_MATRIX(D);
  DATA_SPARSE_MATRIX(W);
  DATA_INTEGER(is_lattice);
  DATA_INTEGER(with_data);
  PARAMETER_VECTOR(beta);
  PARAMETER(log_sd);
  PARAMETER(atanh_rho);
  PARAMETER_VECTOR(u);

  Type sd = exp(log_sd), rho = tanh(atanh_rho), loss;
  if (is_lattice) {
    Eigen::SparseMatrix<Type> precision = (D - rho * W) / (sd * sd);
    loss = density::GMRF(precision, false)(u);  // TMB::normalize adds the constant.
  } else {
    loss = density::SCALE(density::AR1(rho), sd)(u);
  }
  if (!with_data) return loss;
  vector<Type> rate = exp(beta[0] + beta[1] * x + u);
  return loss - dpois(y, rate, true).sum();
}
