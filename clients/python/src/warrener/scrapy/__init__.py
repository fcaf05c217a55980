"""Lets several processes of an unchanged Scrapy spider share one crawl.

ADDONS = {"warrener.scrapy.Addon": 0}
"""

from ._addon import Addon

__all__ = ["Addon"]
