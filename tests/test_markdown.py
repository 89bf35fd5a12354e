from markdown_it import MarkdownIt

from rollcall.markdown import code_span, table


def test_a_cell_keeps_its_bars_and_backslashes():
    text = r"a|b \|x\| c\\|d"
    blocks = MarkdownIt().enable("table").parse(table(["key"], [[code_span(text)]]))
    assert [span.content for block in blocks for span in block.children or ()] == ["key", text]
