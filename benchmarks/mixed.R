# Rscript mixed.R lme4|glmmTMB data.csv: prints the seconds that one fit took, and its log-likelihood.
arguments <- commandArgs(TRUE)
if (!requireNamespace(arguments[1], quietly = TRUE)) quit(status = 3)
d <- read.csv(arguments[2])
d$group <- factor(d$group)
fitter <- if (arguments[1] == "lme4") lme4::glmer else glmmTMB::glmmTMB
seconds <- system.time({
  fit <- fitter(y ~ x1 + x2 + x3 + (1 | group), d, family = binomial)
  errors <- vcov(fit)
})[["elapsed"]]
cat(sprintf("%.3f %.6f\n", seconds, logLik(fit)))
