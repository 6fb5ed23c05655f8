"""Peers that keep a running regression for each key of an event stream: river and screamer.

Each function creates the state of every key, untimed, and returns a consumer of (x, y, key) events.
A consumer returns the last event's slope, which is compared with slrfast's.
Each consumer repeats the event loop, so that no extra function call is timed.
"""

from collections.abc import Callable, Sequence

type Consumer = Callable[[Sequence[tuple]], float]


def create_river_states(keys: Sequence[str]) -> dict[str, tuple]:
    from river.stats import Cov, Var

    return {key: (Cov(), Var()) for key in keys}


def prepare_river_updates(keys: Sequence[str]) -> Consumer:
    states = create_river_states(keys)

    def consume_events(events: Sequence[tuple]) -> float:
        for x, y, key in events:
            covariance, variance = states[key]
            covariance.update(x, y)
            variance.update(x)
        return covariance.get() / variance.get()

    return consume_events


def prepare_river_slopes(keys: Sequence[str]) -> Consumer:
    states = create_river_states(keys)

    def consume_events(events: Sequence[tuple]) -> float:
        for x, y, key in events:
            covariance, variance = states[key]
            covariance.update(x, y)
            variance.update(x)
            slope = covariance.get() / (variance.get() or 1.0)
        return slope

    return consume_events


def prepare_river_window(keys: Sequence[str], window: int) -> Consumer:
    """Return a consumer that reads the slope from `Rolling.obj`, avoiding delegation overhead."""
    from river.stats import Cov, Var
    from river.utils import Rolling

    states = {key: (Rolling(Cov, window), Rolling(Var, window)) for key in keys}

    def consume_events(events: Sequence[tuple]) -> float:
        for x, y, key in events:
            covariance, variance = states[key]
            covariance.update(x, y)
            variance.update(x)
            slope = covariance.obj.get() / (variance.obj.get() or 1.0)
        return slope

    return consume_events


def prepare_screamer_window(keys: Sequence[str], window: int) -> Consumer:
    """Return a consumer that calls `RollingBeta`, which adds a row and returns the slope."""
    from screamer import RollingBeta

    states = {key: RollingBeta(window, "expanding") for key in keys}

    def consume_events(events: Sequence[tuple]) -> float:
        for x, y, key in events:
            slope = states[key](y, x)
        return slope

    return consume_events
