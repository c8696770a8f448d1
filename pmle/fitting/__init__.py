"""Objective, driver, verdict and the record of a fit."""
