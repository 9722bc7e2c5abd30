from functools import cache

import pytest

from specdec import Engine
from specdec_export import export_bundle
from vision import models


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """transformers' model of a case and its bundle. A draft is a slightly different model."""

    @cache
    def export(case, precision="fp32", with_draft=False):
        folder, whole = tmp_path_factory.mktemp("vision"), models.model(case)
        options = {"providers": "cpu", "precision": precision}
        if with_draft:
            draft = models.save(folder / "draft", case, models.model(case, noise=0.03))
            options |= {"draft": draft, "draft_precision": precision}
        export_bundle(models.save(folder / "target", case, whole), folder / "bundle", **options)
        return whole, folder / "bundle"

    return export


@pytest.fixture(scope="session")
def smolvlm(exported):
    return exported("idefics3", with_draft=True)[1]


@pytest.fixture(scope="session")
def engine(smolvlm):
    with Engine.load(smolvlm, threads=1) as loaded:
        yield loaded
