import time
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import real_data
from tenfold.experiments.benchmarks.cleaning import clean_blocks, count_leftovers
from tenfold.pipeline.corpus.files import TextFile
from tenfold.pipeline.corpus.nesting import TooDeepError
from tenfold.pipeline.corpus.wikitext import Cleaner

clean = Cleaner(["Tiedosto", "Luokka"]).clean


@pytest.mark.parametrize(
    ("wikitext", "text"),
    [
        ("'''Bold''', ''slanted'' and '''''both'''''.", "Bold, slanted and both."),
        ("A [[cat]], two [[dog]]s, a [[Bird (animal)|bird]], [[Fish (food)|]].", "A cat, two dogs, a bird, Fish."),
        ("See [[Star Wars: A Film]] and [[:Category:Ships|ships]].", "See Star Wars: A Film and ships."),
        ("A[[File:x.jpg|thumb|A [[cat]] and [http://a.b a [[dog]]]]] b.", "A b."),
        ("A[[Tiedosto:x|pieni|kissa]][[luokka:Kissat]][[Ancien:x.JPG|y]][[de:Katze]] b.", "A b."),
        ("A{{Infobox|a={{b|{{c}}}}|d=[[e|f]]}} b{{{1|x}}}.", "A b."),
        ('A<ref name="a/b">{{cite|x}}</ref><ref name=c/><REF>y</REF > b.', "A b."),
        ("A<!-- {{ <ref> --> b.", "A b."),
        ("A\n{| class=x\n|-\n|\n{|\n| inner\n|}\nstill in the cell\n|}\nb", "A\nb"),
        ("A\n{{table start}}\n|-\n! head\n| cell\n|}\nb", "A\nb"),
        ("A<table><tr><td><table><td>x</table>y</td></tr></table>b", "A\nb"),
        ("A&nbsp;b &amp; c&ndash;d &#233; &lt;b&gt; &amp;nbsp;AT&T", "A b & c–d é <b> AT&T"),
        ("Oslo ({{IPA-no|x}}; {{audio|y}}) is a city ({{x}}, founded 1040; {{y}}).", "Oslo is a city (founded 1040)."),
        ("Call main() or f( x ).", "Call main() or f(x)."),
        (
            "It is {{convert|1,420|m|ft}} high and {{Convert|5|to|7|km2|sqmi|abbr=on}}.",
            "It is 1,420 m high and 5 to 7 km².",
        ),
        ("{{convert|6|ft|2|in|m}}, {{cvt|-5|C|0}}, {{convert|3|e6acre}}", "6 ft 2 in, -5 °C, 3 million acres"),
        ("{{formatnum:1234}}, {{frac|1|1|2}}, {{val|1.5|e=3|u=kg}}, 10<sup>6</sup>", "1234, 1 1/2, 1.5×10^3 kg, 10^6"),
        ("{{As of|2010|5}}, born {{birth date|df=y|1879|03|14}}", "As of May 2010, born 14 March 1879"),
        ("{{nowrap|{{lang|fr|[[Paris|la ville]]}} {{ndash}} 2}}", "la ville – 2"),
        ("[https://a.b/c the site] and [https://a.b]", "the site and"),
        (
            "<nowiki>[[kept]] ''as is''</nowiki>, <math>x+1</math>\n:<math>\\frac{a}{b}</math>",
            "[[kept]] ''as is'', x+1",
        ),
        ("1 < 2 and 3 > 2<br/>so <span style='x'>yes</span>__NOTOC__", "1 < 2 and 3 > 2 so yes"),
        ("A\n== Empty ==\n== Full ==\n=== Sub ===\n* item\n== References ==\n* book", "A\n\nFull\nSub\nitem"),
        (
            "3{{sfrac|1|4}}, 10{{sup|−6}}, 101{{sub|2}}, 5{{sup|th}}, 2<sup>1</sup>⁄<sub>2</sub>",
            "3 1/4, 10^−6, 101_2, 5th, 2 1⁄2",
        ),
        (
            "le {{date|9|juin|1907|au cinéma}}, {{unité|12|km|2}}, {{nombre|40|ponts}}",
            "le 9 juin 1907, 12 km², 40 ponts",
        ),
        (
            "au {{s-|XII}}, le {{1er}} mai, {{w|salt|salts}}, {{gaps|1|500|e=3}}",
            "au XIIe siècle, le 1er mai, salts, 1500×10^3",
        ),
        ("岛有-{zh-cn:灯塔;zh-tw:燈塔}-和-{H|zh-cn:a}--{港}-。\n== 外部链接 ==\n* 网站", "岛有灯塔和港。"),
        ("Isola.\n== Altri progetti ==\n* x\n== 脚注 ==\n* y", "Isola."),
        (
            "Old{{mystery}}, and big {{citation needed}}.{{odd|1}} New.\n{{Box}}'''Tarn''' is wet.",
            "Old, and big. New.\nTarn is wet.",
        ),
        ("A {{never closed|x=1\n|y=2\nThe rest [[stays. <ref>Too", "A\nThe rest stays. Too"),
    ],
)
def test_cleaning(wikitext, text):
    assert clean(wikitext) == text


@pytest.mark.parametrize(
    ("wikitext", "text", "lost"),
    [
        ("It is old. Dr. Lund built it in {{mystery|1}} of oak. It stands.", "It is old. It stands.", 1),
        ("{{mystery|Tarn}} is a river. It is slow. It has 10{{odd|3}} fish.", "It is slow.", 2),
        ("It holds if <math>\\frac{a}{b}</math> is small.\nSo it does.", "So it does.", 1),
        ("島は小さい。灯台は{{謎|1901}}に建った。港もある。", "島は小さい。港もある。", 1),
        ("Tarn {{IPAc-en|t}}, a river, is slow. It is said as {{IPAc-en|t}}.", "Tarn, a river, is slow.", 1),
        ("Tarn (born {{mystery|1}}; died 1901) was a miller.", "Tarn (died 1901) was a miller.", 0),
    ],
)
def test_a_sentence_with_a_hole_is_dropped_and_counted(wikitext, text, lost):
    cleaner = Cleaner()
    assert (cleaner.clean(wikitext), cleaner.broken_sentences) == (text, lost)


MARKUP = ["{{", "}}", "[[", "]]", "[", "]", "{|", "|}", "|", "\n", "=", "<ref>", "</ref>", "<!--", "-->", "'''", " "]
MARKUP += [
    "convert|",
    "val|",
    "frac|",
    "as of|",
    "File:",
    "(",
    ")",
    ",",
    "1",
    "a",
    "<table>",
    "{{x}}",
    "[http://a ",
    "&",
    "<",
]


@given(st.lists(st.sampled_from(MARKUP), max_size=38).map("".join))
def test_any_markup_leaves_the_text_before_it(soup):
    assert clean("Opening words.\n" + soup).startswith("Opening words.")


@pytest.mark.parametrize(
    "piece", [*MARKUP, "<ref ", "<b ", "( ", ", ", "[[a|", "{{a}}", "__A", "==a==\n", "\n:", " (,"]
)
def test_a_megabyte_of_unbalanced_markup_finishes(piece):
    """A hang detector, not a benchmark: at this size a quadratic pass takes many minutes."""
    started = time.process_time()
    for text in (piece * (10**6 // len(piece)), "{{nowrap|" + piece * (10**6 // len(piece)) + "}}"):
        with suppress(TooDeepError):
            clean("a " + text)
    assert time.process_time() - started < 60


def test_nesting_past_the_limit_is_refused():
    assert clean("{{nowrap|" * 40 + "deep" + "}}" * 40) == "deep"
    with pytest.raises(TooDeepError):
        clean("{{nowrap|" * 41 + "deep" + "}}" * 41)


@pytest.mark.parametrize(
    ("name", "sentence", "least_mb"),
    [
        ("enwiki-2016-sample.xml.bz2", "At 1300 mi, Alabama has one of the longest navigable inland waterways", 2.5),
        ("enwiki-tables.xml.bz2", "is a variation on the motion of no confidence which allows a parliament", 0.09),
        ("bgwiki-utf16.xml.bz2", "Новият календар премахва високосните дни", 0.005),
    ],
)
def test_real_dumps_keep_their_prose_and_at_most_one_leftover_per_mb(name, sentence, least_mb):
    path = real_data(f"dumps/{name}")
    with closing(TextFile(path, None, 1)) as file:
        text = clean_blocks(list(file), path)
    megabytes = len(text.encode()) / 1e6
    assert sentence in text and megabytes > least_mb
    assert count_leftovers(text).total() <= megabytes
