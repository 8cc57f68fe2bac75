"""Results that are kept. Only a large one may be dropped, so that must make no difference here."""

from .idiom import Idiom

IDIOMS = [
    Idiom(
        "cleared_by_a_setter",
        """
        _size = $default
        @functools.lru_cache
        def shape(channels): return channels, _size
        def set_size(size):
            global _size
            _size = size
            shape.cache_clear()
        DIMENSIONS = len(shape(3))
        def observe(): return shape(3)
        """,
        ("set_size($value)", "_size = $value"),
    ),
    Idiom(
        "hands_out_ids",
        """
        @functools.lru_cache(maxsize=None)
        def token_id(word): return token_id.cache_info().currsize
        def observe(): return token_id("jam"), token_id("tea")
        """,
        ("token_id('tea')", "token_id('w$number')", "token_id.cache_clear()"),
    ),
    Idiom(
        "vocabulary",
        """
        _cache = {}
        def token_id(word): return _cache.setdefault(word, len(_cache))
        def observe(): return token_id("jam"), token_id("tea")
        """,
        ("token_id('tea')", "token_id('w$number')", "_cache.clear()"),
    ),
    Idiom(
        "of_a_file",
        """
        @functools.lru_cache
        def label(path): return pathlib.Path(path).read_text()
        def observe():
            text = label("$tag.txt")
            import colorsys
            return text
        """,
        ("label.cache_clear()",),
        ("pathlib.Path('$tag.txt').write_text('$number')",),
        files=(("$tag.txt", "1"),),
    ),
    Idiom(
        "memoize",
        """
        def memoize(function):
            results = {}
            @functools.wraps(function)
            def wrapper(key):
                if key not in results:
                    results[key] = function(key)
                return results[key]
            wrapper.clear = results.clear
            return wrapper
        factor = $default
        @memoize
        def scaled(key): return key, factor
        def observe(): return scaled(1)
        """,
        ("factor = $value", "scaled.clear()"),
    ),
    Idiom(
        "mutable_default",
        """
        def seen(item=None, _items=[]):
            _items.append(item)
            return len(_items)
        def observe(): return seen()
        """,
        ("seen($number)",),
    ),
    Idiom(
        "cached_property",
        """
        class Tokenizer:
            source = $default
            @functools.cached_property
            def table(self): return [self.source]
        tokenizer = Tokenizer()
        def observe(): return tokenizer.table
        """,
        ("tokenizer.source = $value", "vars(tokenizer).pop('table', None)"),
    ),
    Idiom(
        "cached_method",
        """
        class Index:
            offset = 1
            @functools.lru_cache(maxsize=8)
            def find(self, key): return key + self.offset
        catalogue = Index()
        def observe(): return catalogue.find(1)
        """,
        ("catalogue.offset = $number", "Index.find.cache_clear()"),
    ),
    Idiom(
        "large_beside_a_switch",
        """
        _fill, _cache = 1, {}
        def set_fill(value):
            global _fill
            _fill = value
            _cache.clear()
        def block(length):
            if length not in _cache:
                _cache[length] = bytes([_fill]) * length
            return _cache[length]
        def observe(): return block(2)
        """,
        ("set_fill($number)", "block(1_200_000)", "set_fill($number)\nblock(1_200_000)"),
        weight=0.5,
    ),
    Idiom(
        "large_table",
        """
        table = b""
        def load(fill):
            global table
            table = bytes([fill]) * 1_200_000
        def observe(): return table[:2], len(table)
        """,
        ("load($number)",),
        weight=0.5,
    ),
]
