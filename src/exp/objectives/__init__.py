"""Advantages, losses and KL estimators, as plain functions of tensors."""
