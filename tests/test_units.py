"""Bandwidths and times, in the spellings that people use."""

import contextlib
import random

import pytest

from gradcomp.planning.units import bits_a_second, format_rate, format_seconds, seconds

GIGABIT = [
    *("1Gbit", "1gbit", "1 Gbit/s", "1GBit/s", "1Gbps", "1gbps", "1 Gb/s", "1Gb", "1G", "1g"),
    *("1GbE", "1 GigE", "1-gigabit", "1 gigabit per second", "1 Gbits/sec", " 1Gbit\r\n"),
    *("1000Mbit", "1 000 Mbps", "1\N{NO-BREAK SPACE}Gbit", "1,0 Gbit", "1.Gbit", "0,001 Tbit"),
    *("125MB/s", "125 MBps", "125 MBytes/sec", "125 megabytes per second", "0.125GB/s"),
    *("1e9", "1,000,000,000", "1_000_000_000 bps", "1e3 Mbit", 1e9, 10**9),
]


@pytest.mark.parametrize("text", GIGABIT)
def test_a_gigabit(text):
    assert bits_a_second(text) == pytest.approx(1e9)


def test_binary_prefixes():
    assert bits_a_second("2 MiB/s") == 2 * 8 * 2**20
    assert bits_a_second("1Gibit") == 2**30


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("100", "give its unit"),
        (10, "give its unit"),
        ("0Gbit", "at least 1 kbit/s"),
        ("1,000 Mbit", "thousands or decimals"),
        ("1GBPS", "bits or bytes"),
        *(
            (text, "such as '1Gbit'")
            for text in ("", "fast", "-1Gbit", "1 Gbit/h", "20ms", "1.2.3G")
        ),
        *((value, "such as '1Gbit'") for value in (float("nan"), float("inf"), "1e999G")),
    ],
)
def test_a_bad_bandwidth_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        bits_a_second(text)


@pytest.mark.parametrize(
    "text",
    [
        *("20ms", "20 ms", "20MS", "20msec", "20 milliseconds", "0.02s", ".02 sec", "0,02 s"),
        *("20000us", "20 000 \N{MICRO SIGN}s", "20000\N{GREEK SMALL LETTER MU}s", "2e7ns", 0.02),
    ],
)
def test_twenty_milliseconds(text):
    assert seconds(text, "latency") == pytest.approx(0.02)


@pytest.mark.parametrize("text", ["20", "20m", "-1ms", "1Gbit", -1, float("nan")])
def test_a_bad_time_is_refused(text):
    with pytest.raises(ValueError, match="latency must be a time with its unit"):
        seconds(text, "latency")


def test_zero_needs_no_unit():
    assert seconds("0", "latency") == 0


def test_what_is_printed_reads_back():
    chance = random.Random(0)
    for _ in range(200):
        rate, time = 10 ** chance.uniform(3.1, 13), 10 ** chance.uniform(-3, 2.9)
        assert bits_a_second(format_rate(rate)) == pytest.approx(rate, rel=0.05)
        assert seconds(format_seconds(time), "time") == pytest.approx(time, rel=0.01)


def test_any_text_gives_a_sound_number_or_a_value_error():
    chance, pieces = (
        random.Random(0),
        [*"019.,_' -+eE/gGmMkibBsu\u017f\u0131\u212a\u0663", "it", "ps"],
    )
    for _ in range(20_000):
        text = "1" + "".join(chance.choices(pieces, k=chance.randrange(6)))
        with contextlib.suppress(ValueError):
            assert 1e3 <= bits_a_second(text) < float("inf")
        with contextlib.suppress(ValueError):
            assert 0 <= seconds(text, "time") < float("inf")
