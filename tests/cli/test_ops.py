from opkiln.frontends.onnx import registry


def test_the_table_follows_the_registry(cli, monkeypatch):
    monkeypatch.setitem(registry.OPERATORS, ("acme", "Frobnicate"), [registry.OnnxOperator(abs, since=3)])
    monkeypatch.delitem(registry.OPERATORS, ("", "Abs"))
    text = cli.succeeds("ops").out
    assert "acme: 1 supported\nFrobnicate 3+" in text
    assert "Missing: Abs" in text


def test_markdown_starts_where_the_standard_does(cli):
    assert "| Erf | 9+ |" in cli.succeeds("ops", "--markdown").out.splitlines()


def test_the_mobile_formats_are_listed(cli):
    lines = cli.succeeds("ops", "--markdown").out.splitlines()
    tflite, nnapi = lines.index("## TFLite"), lines.index("## NNAPI")
    assert "| CUSTOM:TFLite_Detection_PostProcess |" in lines[tflite:nnapi]
    assert "| ROI_ALIGN |" in lines[nnapi:]
