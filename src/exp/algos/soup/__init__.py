"""`algo=soup`: Rewarded Soups (Ramé et al., 2023). One model for each reward, averaged by the preference."""

from exp.algos.soup.algorithm import Soup

__all__ = ["Soup"]
