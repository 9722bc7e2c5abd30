"""Several bundles in one server: they load on demand, leave, and are replaced under load."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from specdec import BundleError, Engine, InvalidRequest
from specdec.server.catalog import Catalog, Listing, Source, read_catalog
from specdec.server.errors import ApiError
from specdec.server.models import Models
from tools.live_server import specdec_server

ASK = {"prompt": "The river", "max_tokens": 24, "ignore_eos": True, "logprobs": 0}


class World:
    """Stands for the memory, and for the bundles on disk."""

    def __init__(self, memory, names="abc", **options):
        self.log, self.loaded, self.most, self.broken = [], set(), 0, set()
        world = self

        @dataclass(frozen=True)
        class Scripted(Source):
            def open(self):
                if self.bundle in world.broken:
                    raise BundleError("It is damaged.")
                world.loaded.add(self.bundle)
                world.most = max(world.most, len(world.loaded))
                world.log.append(self.bundle)
                return SimpleNamespace(bundle=self.bundle, close=lambda: world.loaded.remove(self.bundle))

        self.sources = [Scripted(name, name, {}, None, memory=1) for name in names]
        self.models = Models(Catalog(self.sources, memory), lambda: Catalog(self.sources, memory), **options)

    async def ask(self, name, until=None):
        async with self.models.use(self.models.find(name)) as engine:
            await (until.wait() if until else asyncio.sleep(0))
            assert engine.bundle in self.loaded
            return engine.bundle


async def settle():
    for _ in range(20):
        await asyncio.sleep(0.001)


def test_the_least_recently_used_makes_room():
    async def main():
        world = World(memory=2)
        assert [await world.ask(name) for name in "abaca"] == list("abaca")
        assert (world.log, world.loaded, world.most) == (list("abc"), {"a", "c"}, 2)

    asyncio.run(main())


def test_a_busy_model_finishes_first_and_waiting_requests_share_a_load():
    async def main():
        world, done = World(memory=1), asyncio.Event()
        first = asyncio.create_task(world.ask("a", done))
        await settle()
        waiting = [asyncio.create_task(world.ask(name)) for name in "bbcb"]
        await settle()
        waiting += [asyncio.create_task(world.ask(name)) for name in "ab"]
        waiting.pop(0).cancel()  # the one that began the load
        await settle()
        assert world.log == ["a"]
        done.set()
        assert await asyncio.gather(first, *waiting) == list("abcbab")
        assert (world.log, world.most) == (list("abca"), 1)

    asyncio.run(main())


def test_an_idle_model_leaves_and_a_busy_one_stays():
    async def main():
        world, done = World(memory=2, idle_seconds=0), asyncio.Event()
        busy = asyncio.create_task(world.ask("a", done))
        await world.ask("b")
        world.models.unload_idle()
        while world.loaded != {"a"}:
            await settle()
        done.set()
        assert (await busy, await world.ask("b")) == ("a", "b")

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_load_that_fails_is_tried_again():
    async def main():
        world = World(memory=2)
        world.broken.add("a")
        with pytest.raises(ApiError, match="could not be loaded"):
            await world.ask("a")
        world.broken.clear()
        assert await world.ask("a") == "a"

    asyncio.run(main())


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("memory", [1, 2])
def test_a_replacement_loses_no_request_and_keeps_to_the_budget(memory, is_broken):
    async def main():
        world, answers = World(memory, "a"), []
        world.broken |= {"new"} if is_broken else set()

        async def keep_asking():
            while True:
                answers.append(await world.ask("a"))

        clients = [asyncio.create_task(keep_asking()) for _ in range(3)]
        while not answers:
            await settle()
        world.sources = [replace(world.sources[0], bundle="new")]
        assert await world.models.reload() == {"a": "failed" if is_broken else "replaced"}
        last = "a" if is_broken else "new"
        assert await world.ask("a") == last
        while world.loaded != {last}:
            await settle()
        assert not any(client.done() for client in clients) and world.most <= memory

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_reload_adds_and_removes_models():
    async def main():
        world = World(3, "abc")
        await world.ask("b")
        world.sources = [replace(world.sources[2], name="d"), world.sources[0]]
        assert await world.models.reload() == {"d": "added", "a": "unchanged", "b": "removed", "c": "removed"}
        assert await world.ask(None) == "c"
        with pytest.raises(ApiError, match="Ask for 'd' or 'a'"):
            await world.ask("b")

    asyncio.run(main())


def test_caches_share_what_the_weights_leave(tiny_bundle):
    listings = [Listing(str(tiny_bundle), name) for name in "ab"]
    sources = read_catalog(listings, ["c=b"], 40 << 20, True).sources
    assert sum(source.memory for source in sources) <= 40 << 20 and sources[1].aliases == ("c",)
    with sources[0].open() as engine:
        assert 15 << 20 < engine.cache_memory.capacity < sources[0].memory
    with pytest.raises(InvalidRequest, match="'a' needs over"):
        read_catalog(listings, [], 1000, True)
    with pytest.raises(InvalidRequest, match="named 'b'"):
        read_catalog(listings, ["b"], None, False)


def test_a_server_with_two_bundles_and_one_replaced_under_load(tiny_bundle, tiny_int8_bundle, tmp_path):
    def scores(bundle):
        with Engine.load(bundle, threads=1) as engine:
            return [each.logprob for each in engine.generate(**ASK).logprobs]

    old, new = scores(tiny_bundle), scores(tiny_int8_bundle)
    assert old != new
    shutil.copytree(tiny_bundle, tmp_path / "live")
    (config := tmp_path / "server.toml").write_text(
        "threads = 1\n[models.main]\nbundle = 'live'\naliases = ['best']\n"
    )
    with specdec_server(tiny_int8_bundle, "--model-name=small", "--config", config) as server:

        def ask(model):
            status, reply = server.ask("/v1/completions", ASK | {"model": model})
            assert status == 200, reply
            return reply["model"], reply["choices"][0]["logprobs"]["token_logprobs"]

        def loaded():
            return {card["id"]: card["loaded"] for card in server.ask("/v1/models")[1]["data"]}

        assert loaded() == {"small": True, "main": False, "best": False}
        assert (ask("best"), ask(None)) == (("main", old), ("small", new))
        assert all(loaded().values())
        assert server.ask("/reload", {}) == (200, {"models": {"small": "unchanged", "main": "unchanged"}})

        answers, enough = [], threading.Event()

        def keep_asking():
            while not enough.is_set():
                answers.append(ask("main")[1])

        with ThreadPoolExecutor(3) as pool:
            clients = [pool.submit(keep_asking) for _ in range(3)]
            try:
                shutil.rmtree(tmp_path / "live")
                assert server.ask("/reload", {})[1]["error"]["code"] == "not_reloaded"
                shutil.copytree(tiny_int8_bundle, tmp_path / "live")
                assert server.ask("/reload", {})[1]["models"]["main"] == "replaced"
                server.wait_until(lambda: "Unloaded main" in server.log, 60)
                assert ask("main")[1] == new
            finally:
                enough.set()
        assert [client.result() for client in clients] == [None] * 3
        assert answers[0] == old and all(answer in (old, new) for answer in answers)
        assert server.metric("specdec_prompt_tokens_total", model="small") > 0
