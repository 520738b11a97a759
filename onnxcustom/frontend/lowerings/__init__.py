"""Operators that are traced as other, standard ones."""
