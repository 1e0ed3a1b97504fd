"""The check at start, on users and servers that each lack something."""

import re

import pytest

from harness.cluster import Cluster
from harness.redis_server import RedisServer
from harness.waiting import free_port
from tests.support.servers import DOCUMENTED_RULES, ROOT, SERVERS, add_user, installed
from tokenmill.broker.scripts import load_script
from tokenmill.broker.store import Store, StoreUnavailable, check_store
from tokenmill.errors import StartupError
from tokenmill_api.chores.connection import connect

EVERYTHING = "~* &* +@all"
# A user's rules, the commands that the refusal names, and the rules that it asks for.
LACKS = [
    ("~* +@all", "SPUBLISH, SSUBSCRIBE", "&tokenmill:*"),
    ("~other:* &* +@all", "EVAL, EVALSHA, GET", "~tokenmill:*"),
    ("~tokenmill:{* &* +@all", "GET", "~tokenmill:*"),
    (f"{EVERYTHING} -@dangerous", "INFO", "+info"),
    (f"{EVERYTHING} -@scripting", "EVAL, EVALSHA", "+eval +evalsha"),
    (f"{EVERYTHING} -hkeys -time", "TIME, HKEYS", "+time +hkeys"),
    (f"{EVERYTHING} -xgroup|create", "XGROUP CREATE", "+xgroup|create"),
    (f"{EVERYTHING} -del", "DEL", "+del"),
    (f"{EVERYTHING} -info -sunsubscribe", "INFO, SUNSUBSCRIBE", "+info +sunsubscribe"),
]


def test_a_refusal_names_the_rules_that_are_missing_and_those_are_enough(server):
    for rules, commands, missing in LACKS:
        with pytest.raises(StartupError) as refusal:
            check_store(add_user(server, rules))
        assert str(refusal.value) == (
            f"Redis at {server.url} refuses {commands}, which tokenmill needs; "
            f"add {missing} to its user's ACL rules"
        )
        check_store(add_user(server, f"{rules} {missing}"))
        assert server.client.keys() == []


def test_a_full_store_passes_unless_it_lacks_a_rule(server):
    allowed = add_user(server, DOCUMENTED_RULES)
    server.client.config_set("maxmemory", 1)
    check_store(allowed)
    with pytest.raises(StartupError, match="refuses SPUBLISH, SSUBSCRIBE"):
        check_store(add_user(server, "~* +@all"))


def test_chores_need_the_keys_of_rq(server):
    with pytest.raises(StartupError, match=r"needs the ACL rules ~rq:\*"):
        connect(add_user(server, DOCUMENTED_RULES.replace("~rq:*", "")))


def test_a_replica_is_refused(server):
    server.client.replicaof("127.0.0.1", free_port())
    with pytest.raises(StartupError, match="is a replica"):
        check_store(server.url)


@pytest.mark.parametrize("program", SERVERS)
@pytest.mark.parametrize("command", ["SSUBSCRIBE", "XCLAIM"])
def test_a_command_that_the_server_does_not_have_is_named(tmp_path, program, command):
    with (
        RedisServer(tmp_path, server=installed(program), rename_command=(command, "X")) as server,
        pytest.raises(StartupError, match=rf"(?i)refuses {command}, which.*unknown.*command"),
    ):
        check_store(server.url)


def test_every_command_in_the_source_is_tried():
    paths = [
        path
        for folder in ("shared", "api", "worker", "ops")
        for suffix in ("lua", "py")
        for path in (ROOT / folder).rglob(f"*.{suffix}")
    ]
    call = re.compile(r"""(?:redis\.p?call|store\.command)\(\s*['"]([A-Z]+)""")
    used = {command for path in paths for command in call.findall(path.read_text())}
    tried = set(re.findall(r"[{(]'([A-Z]+)", load_script("try_commands").source))
    assert len(used) > 30 and used - tried == set()


async def test_each_primary_of_a_cluster_is_checked_measured_and_can_make_it_ready(tmp_path):
    with Cluster(tmp_path) as cluster:
        for number, node in enumerate(cluster.primaries, 1):
            add_user(node, DOCUMENTED_RULES)
            node.client.config_set("maxmemory", number * 2**30)
        cluster.wait_until_up()
        url = re.sub("//.*@", "//valkey:hush@", cluster.url)
        for node in cluster.primaries:
            add_user(node, "~* +@all")
            async with Store(url) as store:
                with pytest.raises(StartupError, match=rf"node \S+:{node.port}\).*&tokenmill"):
                    await store.check()
            add_user(node, DOCUMENTED_RULES)

        async with Store(url) as store:
            await store.check()
            limits = {p.node: (await p.memory()).limit_bytes for p in await store.primaries()}
            assert limits == {
                f"127.0.0.1:{node.port}": number * 2**30
                for number, node in enumerate(cluster.primaries, 1)
            }
            for node in cluster.primaries:
                await store.check_writable()
                node.client.config_set("min-replicas-to-write", 1)
            with pytest.raises(StoreUnavailable, match="NOREPLICAS"):
                await store.check_writable()
