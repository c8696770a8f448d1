# Rscript peers.R MODEL PACKAGE data.csv: prints the seconds that one fit and its standard errors
# took, and its log-likelihood. The status is 3 if the package is not installed.
arguments <- commandArgs(TRUE)
package <- arguments[2]
if (!suppressMessages(requireNamespace(package, quietly = TRUE))) quit(status = 3)
d <- read.csv(arguments[3])

with_errors <- function(fit) {
  vcov(fit)
  logLik(fit)
}

# TMB's template is compiled first, which is not part of its time.
if (package == "TMB") {
  script <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
  file.copy(file.path(dirname(script), "counts.cpp"), tempdir())
  setwd(tempdir())
  TMB::compile("counts.cpp", "-O2")
  dyn.load(TMB::dynlib("counts"))
}

counts <- function(is_lattice) {
  side <- if (is_lattice) sqrt(nrow(d)) else 2
  path <- Matrix::bandSparse(side, k = c(-1, 1)) * 1
  W <- Matrix::kronecker(path, Matrix::Diagonal(side)) + Matrix::kronecker(Matrix::Diagonal(side), path)
  D <- Matrix::sparseMatrix(seq_len(side^2), seq_len(side^2), x = Matrix::rowSums(W))
  data <- list(x = d$x, y = d$y, D = D, W = W, is_lattice = is_lattice, with_data = 1)
  start <- list(beta = c(0, 0), log_sd = 0, atanh_rho = 0.5, u = numeric(nrow(d)))
  model <- TMB::MakeADFun(data, start, random = "u", DLL = "counts", silent = TRUE)
  if (is_lattice) model <- TMB::normalize(model, flag = "with_data")
  fit <- nlminb(model$par, model$fn, model$gr)
  TMB::sdreport(model, fit$par)
  -fit$objective
}

ratings <- function(REML) {
  with_errors(lme4::lmer(y ~ service + (1 | s) + (1 | d) + (1 | dept), d, REML = REML))
}

fits <- list(
  insteval = function() ratings(FALSE),
  insteval_reml = function() ratings(TRUE),
  series = function() counts(0),
  lattice = function() counts(1),
  orthodont = function() {
    with_errors(nlme::lme(distance ~ age * Sex, d, ~ 1 | Subject, nlme::corAR1()))
  },
  mcycle = function() -mgcv::gam(accel ~ s(times, k = 20), data = d, method = "REML")$gcv.ubre[[1]],
  mixed = function() {
    fitter <- if (package == "lme4") lme4::glmer else glmmTMB::glmmTMB
    with_errors(fitter(y ~ x1 + x2 + x3 + (1 | group), d, family = binomial))
  },
  sleepstudy = function() {
    with_errors(lme4::lmer(Reaction ~ Days + (Days | Subject), d, REML = FALSE))
  },
  salamanders = function() {
    formula <- count ~ spp + mined + (1 | site)
    with_errors(glmmTMB::glmmTMB(formula, d, glmmTMB::nbinom2, ziformula = ~ spp + mined))
  },
  # A gamma frailty integrates in closed form, which an R user would write out.
  kidney = function() {
    events <- tapply(d$status, d$id, sum)
    loss <- function(p) {
      eta <- p[1] + p[2] * d$age + p[3] * d$female
      shape <- exp(p[4])
      size <- exp(-p[5])
      hazards <- tapply(exp(eta) * d$time^shape, d$id, sum)
      -sum(d$status * (eta + p[4] + (shape - 1) * log(d$time))) -
        sum(lgamma(size + events) - lgamma(size) + size * log(size) -
              (size + events) * log(size + hazards))
    }
    fit <- nlminb(numeric(5), loss)
    solve(optimHess(fit$par, loss))
    -fit$objective
  },
  theoph = function() {
    with_errors(nlme::nlme(
      conc ~ SSfol(Dose, Time, lKe, lKa, lCl), d, fixed = lKe + lKa + lCl ~ 1,
      random = nlme::pdDiag(lKa + lCl ~ 1), groups = ~Subject, start = c(-2.5, 0.5, -3)
    ))
  },
  mallard = function() {
    by_visit <- function(values) tapply(values, d[c("site", "visit")], sum)
    sites <- aggregate(d[c("length", "elev", "forest")], d["site"], mean)
    visits <- lapply(d[c("ivel", "date")], by_visit)
    frame <- unmarked::unmarkedFramePCount(by_visit(d$count), sites, visits)
    -unmarked::pcount(~ ivel + date + I(date^2) ~ length + elev + forest, frame, K = 50)@negLogLike
  }
)

seconds <- system.time(reached <- fits[[arguments[1]]]())[["elapsed"]]
cat(sprintf("%.3f %.6f\n", seconds, reached))
