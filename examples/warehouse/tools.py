"""A warehouse's records, as tools. Each figure is a hash, so a model can only learn to look it up."""

import zlib


def stock(item: str) -> int:
    """Tells how many are in stock.

    Args:
        item: Its name.
    """
    return figure("stock", item)


def price(item: str) -> int:
    """Tells the price in cents.

    Args:
        item: Its name.
    """
    return figure("price", item)


def weight(item: str) -> int:
    """Tells the weight in grams.

    Args:
        item: Its name.
    """
    return figure("weight", item)


def figure(record: str, item: str) -> int:
    return 100 + zlib.crc32(f"{record} {item.strip().lower()}".encode()) % 900


TOOLS = [stock, price, weight]
