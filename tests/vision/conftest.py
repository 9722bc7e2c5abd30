from functools import cache, partial

import pytest

from once import made_once
from specdec import Engine
from specdec_export import export_bundle
from vision import models


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """transformers' model of a case and its bundle. A draft is a slightly different model."""

    def export(case, whole, precision, with_draft, folder):
        options = {"providers": "cpu", "precision": precision}
        if with_draft:
            draft = models.save(folder / "draft", case, models.model(case, noise=0.03))
            options |= {"draft": draft, "draft_precision": precision}
        export_bundle(models.save(folder / "target", case, whole), folder / "bundle", **options)

    @cache
    def model_and_bundle(case, precision="fp32", with_draft=False):
        whole = models.model(case)
        make = partial(export, case, whole, precision, with_draft)
        return whole, made_once(tmp_path_factory, f"vision-{case}-{precision}-{with_draft}", make) / "bundle"

    return model_and_bundle


@pytest.fixture(scope="session")
def smolvlm(exported):
    return exported("idefics3", with_draft=True)[1]


@pytest.fixture(scope="session")
def engine(smolvlm):
    with Engine.load(smolvlm, threads=1) as loaded:
        yield loaded
