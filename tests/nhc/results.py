def said(result):
    """A line's messages, without the name of its check."""
    assert not result.unknowns
    texts = [each.message for each in result.failures] or [f"{each} (warning)" for each in result.warnings]
    return "".join(text.partition(":  ")[2] for text in texts)
