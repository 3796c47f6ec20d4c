"""Tries a rewritten schema's grammar on values and on random walks, a byte at a time."""

import itertools
import json

from corral.gateway.constraints.probing import json_lark, matcher_for
from corral.gateway.constraints.schema.rewrite import rewrite

_PLAIN = b'{}[]",: abc012.-truefalsn\\'


class SchemaGrammar:
    def __init__(self, schema):
        rewritten = rewrite(schema)
        self.is_looser, self.fault = rewritten.is_looser, rewritten.fault
        self._start = matcher_for(json_lark(rewritten.schema))

    def accepts_text(self, text):
        matcher, spelling = self._start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(spelling) == len(spelling) and matcher.is_accepting()

    def accepts(self, value):
        """Whether the grammar takes the value with its keys in some order."""
        return any(
            self.accepts_text(json.dumps(each, ensure_ascii=False)) for each in _forms(value)
        )

    def walk(self, chance):
        """A text that the grammar lets end, or None if the walk found no end."""
        matcher, text = self._start.deep_copy(), bytearray()
        for _ in range(80):
            if matcher.is_accepting() and (matcher.is_stopped() or chance.random() < 0.6):
                return text.decode()
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), f"nothing can follow {text}"
            closers, plain, every = (
                [byte for byte in options if mask[byte]] for options in (b'"]}', _PLAIN, range(256))
            )
            if not every:
                return text.decode()
            text.append(
                chance.choice(closers if closers and chance.random() < 0.4 else plain or every)
            )
            matcher.consume_token(text[-1])
        return None


def _forms(value):
    """Yield the value with its keys in each order, and with 1.0 as 1."""
    if isinstance(value, dict):
        for keys in itertools.islice(itertools.permutations(value), 120):
            for members in _forms([value[key] for key in keys]):
                yield dict(zip(keys, members, strict=True))
    elif isinstance(value, list):
        yield from map(list, itertools.islice(itertools.product(*map(_forms, value)), 24))
    else:
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
        yield int(value) if is_whole else value
