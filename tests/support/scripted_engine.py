"""A real engine, with its tokenizer and chat template, around a scripted model."""

from unittest import mock

import bundles
from scripted import ScriptedModel
from specdec.core.kv_cache_manager import CachePolicy
from specdec.engine import Engine
from specdec.engine.loading import Models


def scripted_engine(folder, tokenizer, template, logits, vocab_size, **limits):
    def load_models(bundle, settings):
        model = ScriptedModel(logits, vocab_size, reproducible=True, kernel=None, **limits)
        return Models(bundle, "cpu", model, None, None, CachePolicy(), side_by_side=False, close=lambda: None)

    (folder / "template.jinja").write_text(template, encoding="utf-8")
    with mock.patch("specdec.engine.engine.load_models", load_models):
        return Engine.load(
            bundles.write(folder / "bundle", tokenizer.to_str()), chat_template=folder / "template.jinja"
        )
