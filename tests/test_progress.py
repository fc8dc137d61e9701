from specjax.utils import progress


def test_a_log_gets_a_line_at_the_start_and_then_only_when_one_is_due(capsys, monkeypatch):
    assert list(progress.track("abc", "Reading KV")) == list("abc")
    assert capsys.readouterr().err == "specjax: reading KV: 0 of 3\n"
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", -1)
    with progress.Bar("Training", 9, done=7) as bar, progress.Bar("Hidden", 9, hidden=True) as hidden:
        bar.advance("loss 2")
        hidden.advance()
    assert capsys.readouterr().err == "specjax: training: 7 of 9\nspecjax: training: 8 of 9, loss 2\n"
