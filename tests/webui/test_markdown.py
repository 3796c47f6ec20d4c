"""What an answer's Markdown becomes."""

import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.webui.markdown import render_blocks


def rendered(source):
    return "".join(render_blocks(source))


def shown(source):
    return html.unescape(re.sub(r"<[^>]*>", "", rendered(source).replace("<br>", "\n"))).strip()


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and 2**3**4, a*b + c*d, (a+b)*(c+d)*e, 2 * 3 * 4",
        "__init__.py, __name__ == __main__, _private_ and snake_case_name",
        "src/**/*.py, a/*/b/*/c, *.py and *.js*, COUNT(*) or COUNT(*)",
        "f(*args, **kwargs) and g(*args, **kwargs)",
        r"C:\Users\_me\.config, \\server\share, \d+\.\d+ and \[a-z\]",
        "&amp; &lt; &#65; &copy;",
        "It costs $5, or $10 to $20. $HOME/$USER and ${a}${b} and $(pwd)/$(date)",
        "[1]: https://example.com/paper",
        "Total\n=====",
        "| a | b |\n| - | - |\n| 1 | 2 | 3 |",
        "<b>bold</b> <!-- note --> <T>",
        "> " * 120 + "deep",
        "handlers[name](event) and arr[i](x)",
        ">>> f(1)\n>= 5",
        "* * * * * cmd",
        "* * * * *",
        "It costs $5, or 10$.",
        "if a:\n  b",
        *("299792458.", "42.", "7)", "1986. A year", "007. Bond", "1. 2. 2020", "-", "+", "*"),
        *("char *p; int* q", "void f(char *name, Node* next)", "Node *left, Node* right"),
        *("char **argv; int** q", "int *a and char* b", "x = *p + y* z", "g(Foo *a, Bar* b)"),
        *('grep "*error*"', "find . -name '*test*'", "ls *log*", "find . -name *tmp* -delete"),
        *("lib-*dev* and *cache*/x", "2 *3* 4", "长*宽*高", "a *b\nc* d", "f(**a), g(b**)"),
        *("**p, q*", "好的~~谢谢~~", "x = ~~y; z~~ 1", "~5 to ~10", "a_b_c", "~~~~^^^\nError"),
        *("#", "###", "# of rows: 5", ">", "> 5 kg", "___", "********"),
        *("handlers[name]()", "[](http://a.example)", "Ann <ann@a.example>", "<http://a/b%20c>"),
        *(r"sed 's/\(a\)/\1/'", r"\(.*\) and \[\d+\]", r"\[INFO\]", r"see \[1\], \[my_name\]"),
        *("from $$ to $$$", "cheap ($$) or dear ($$)", "echo $$ and $$"),
    ],
)
def test_text_is_shown_as_it_was_written(text):
    assert shown(text) == text and "formula" not in rendered(text)


@pytest.mark.parametrize(
    ("source", "part"),
    [
        ("a **bold** word", "a <strong>bold</strong> word"),
        ("**Note:** (*so*), ***all***.", "<strong>Note:</strong> (<em>so</em>), <em><strong>all"),
        ("**`code`** and **.env**", "<strong><code>code</code></strong> and <strong>.env<"),
        ("这是**重点**内容", "这是<strong>重点</strong>内容"),
        ("> so\n\n* * *\n- a\n  - b", '</blockquote>\n<hr>\n<ul data-marker="-"><li>a<ul'),
        ("+ added\n- removed", '<ul data-marker="+"><li>added'),
        ("*a " * 400 + "b* " * 400, "<em>a <em>a "),
        ("## C #", "<h2>C #</h2>"),
        ("# Title\nIt is *very* good; see *War and Peace*.", "<em>very</em> good; see <em>War"),
        ('"**Yes, x = 5**" and **1) Go**', "<strong>Yes, x = 5</strong>&quot; and <strong>1) Go"),
        ("**a *b* c** ~~**old**~~", "<strong>a <em>b</em> c</strong> <s><strong>old"),
        ("[*a*](http://a.example)", "<em>a</em></a>"),
        ("99. a\n100. b", '<span class="marker">100. </span>b'),
        ("1) a\n2) b", '<span class="marker">2) </span>b'),
        ("- 5\n+ 3", '<span class="marker">- </span>5'),
        ("~~~sh\nls\n~~~", "<span>sh</span>"),
        ("3. a\n7. b", '<li value="7">b'),
        ("| a |\n| - |\n| 1 |", "<td>1</td>"),
        ("```python\n\nif x:\n```", '<pre>\n\n<span class="hl-k">if</span>'),
        ("```nosuch <x>\n<y>\n```", "<span>nosuch &lt;x&gt;</span>"),
        ("![p](http://host/p.png)", '!<a href="http://host/p.png" target="_blank"'),
        ("[x](javascript:alert(1))", "[x](javascript:alert(1))"),
    ],
)
def test_markdown_is_rendered(source, part):
    assert part in rendered(source)


@pytest.mark.parametrize(
    ("source", "tex", "is_display"),
    [
        (r"so \(x_1 * y_2 * z\).", "x_1 * y_2 * z", False),
        ("so $a_1 < b$, and $5", "a_1 < b", False),
        ("so $f(x)$.", "f(x)", False),
        (r"see \[x^2\] here", "x^2", True),
        (r"see \[a \\[2pt] \frac12\] here", r"a \\[2pt] \frac12", True),
        ("| a | b |\n|-|-|\n| $|x|$ | 1 |", "|x|", False),
        ("| a | b |\n|-|-|\n| \\(P(a | b) \\|v\\|\\) | 1 |", r"P(a | b) \|v\|", False),
        ("so $(a+b)^2$ and $f'$.", "(a+b)^2", False),
        ("so $$a^2$$ it is", "a^2", True),
        ("Then\n\\[\na\n- b\n\n= c\n\\]\nfollows.", "\na\n- b\n\n= c\n", True),
        ("1. Step\n   $$\n   a\n   $$", "\na\n", True),
    ],
)
def test_a_formula_reaches_the_browser_whole(source, tex, is_display):
    kind, found = re.search(r'class="(formula.*?)" data-tex="([^"]*)"', rendered(source)).groups()
    assert (html.unescape(found), "display" in kind) == (tex, is_display)


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `a | b` | `x || y` |", ["a | b", "x || y"]),
        (r"| `a \| b` | c \| d |", ["a | b", "c | d"]),
        (r"| `grep 'a\|b' | wc` | ``|`|`` |", [r"grep 'a\|b' | wc", "|`|"]),
        ("| ` | a lone ` |", ["`", "a lone `"]),
        ("|$a|b$|", ["$a", "b$"]),
        ("| one<br>two |", ["one<br>\ntwo", ""]),
    ],
)
def test_a_row_is_split_only_between_its_cells(row, cells):
    table = rendered(f"| `|` | b |\n|:-|-:|\n{row}").replace("<br>", "\n")
    found = re.findall(r"<td[^>]*>(.*?)</td>", table, re.DOTALL)
    assert [html.unescape(re.sub(r"<[^>]*>", "", cell)) for cell in found] == cells


PIECES = [*"*_`$|\\#>-=[]()<&!~ ", "\n", "\n\n", "**", "$$", "\\(", "\\)", "```", "|-|", "Q", "é"]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_no_letter_is_lost_and_no_tag_is_made_up(source):
    if "](" not in source:  # A link's address is in its tag.
        assert shown(source).count("Q") == source.count("Q")
    assert "<Q" not in rendered(source)


# Each element stands for these characters of the source, and for no others.
MARKUP = {
    "<em>|<strong>|<hr>": "*",
    "<s>": "~",
    "<h[1-6]>": "#",
    "<blockquote>": ">",
    "<ul ": "*+-",
    "<hr>": "-",
    "<code>": "`",
    "<pre>": "`~",
    "<table>": "|-:\\",
}
LINES = st.lists(st.sampled_from([*PIECES, *"+.;\"'/{}^%:0", "1. ", "1986", "- ", "~~", "&lt;"]))


@settings(max_examples=500)
@given(LINES.map("".join))
def test_a_character_goes_only_where_an_element_stands_for_it(source):
    page = re.sub(r'<li value="(\d+)">', r"\1.", rendered(source))
    page = re.sub(r"<button.*?</button>", "", page)
    text = html.unescape(re.sub(r"<[^>]*>", "", page))
    markup = "".join(signs for tag, signs in MARKUP.items() if re.search(tag, page))

    def kept(characters):
        return [each for each in characters if not each.isspace() and each not in markup]

    assert kept(text) == kept(source)
