"""The Files API, and how it takes a body apart."""

import socket
from urllib.parse import unquote

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.waiting import wait_for, wait_for_empty, wait_for_equal
from tests.api.batches.rig import stored_files
from tokenmill.errors import RequestError
from tokenmill_api.files.multipart import MAX_FILE_BYTES, MAX_FORM_BYTES, Form

FORM_TYPE = "multipart/form-data; boundary=edge"
END = b"--edge--\r\n"


def part(name, value, filename=None):
    named = b"" if filename is None else b'; filename="%b"' % filename.encode()
    head = b'--edge\r\nContent-Disposition: form-data; name="%b"%b' % (name.encode(), named)
    return b"%b\r\n\r\n%b\r\n" % (head, value)


def post(mill, *parts):
    return mill.http.post("/v1/files", content=b"".join(parts), headers={"content-type": FORM_TYPE})


def bodies(mill):
    return {path for path in stored_files(mill) if path.parent.name == "bodies"}


def test_a_file_is_stored_read_and_deleted(mill, client):
    content, before = bytes(range(256)) * 10_000, bodies(mill)
    file = client.files.create(file=("rows.jsonl", content), purpose="batch")
    assert (file.bytes, file.filename, file.purpose) == (len(content), "rows.jsonl", "batch")
    assert file.expires_at == file.created_at + 30 * 24 * 3600
    assert client.files.retrieve(file.id) == client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).content == content
    [path] = [path for path in bodies(mill) - before if path.stat().st_size == len(content)]

    assert client.files.delete(file.id).deleted and not path.exists()
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_files_are_listed_by_purpose_in_pages_and_in_either_order(client):
    ids = [client.files.create(file=("a", b""), purpose="vision").id for _ in range(5)]
    other = client.files.create(file=("a", b""), purpose="user_data")
    client.files.delete(ids.pop(2))
    assert [file.id for file in client.files.list(purpose="vision", limit=3)] == ids[::-1]
    assert [file.id for file in client.files.list(purpose="vision", limit=1, order="asc")] == ids
    assert other in client.files.list().data and other.expires_at is None
    with pytest.raises(openai.BadRequestError, match="after"):
        client.files.list(after="nothing")


@pytest.mark.parametrize(
    "name", ["../../up.jsonl", "雪 é; x=y.jsonl", "<b>%0d%0aset-cookie: a", ""]
)
def test_a_name_is_only_text_and_fields_may_follow_the_file(mill, name):
    file = post(mill, part("file", b"{}", name), part("purpose", b"batch"), END).json()
    assert file["filename"] == name
    download = mill.http.get(f"/v1/files/{file['id']}/content")
    kind, _, quoted = download.headers["content-disposition"].partition("; filename*=UTF-8''")
    assert (kind, unquote(quoted), download.content) == ("attachment", name, b"{}")
    assert not set(quoted) & set(' ";/<\r\n') and not list(mill.folder.rglob("up.jsonl"))


FILE, PURPOSE = part("file", b"refused", "a"), part("purpose", b"batch")
REFUSED = {
    "purpose": [FILE, part("purpose", b"batch_output"), END],
    "'file' is required": [PURPOSE, END],
    "twice": [FILE, FILE, PURPOSE, END],
    "not a text field": [part("file", b"rows.jsonl"), PURPOSE, END],
    "closing boundary": [PURPOSE, FILE],
    "malformed": [b"--edge\r\nno header\r\n\r\n"],
    "seconds": [FILE, PURPOSE, part("expires_after[seconds]", b"0"), END],
    "anchor": [FILE, PURPOSE, part("expires_after[anchor]", b"now"), END],
    "fields beside": [FILE, part("note", b"x" * MAX_FORM_BYTES), END],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refused_upload_names_its_cause_and_leaves_nothing(mill, cause):
    reply = post(mill, *REFUSED[cause])
    assert reply.is_client_error and cause in reply.json()["error"]["message"]
    assert not [path for path in bodies(mill) if path.stat().st_size == len(b"refused")]


def open_upload(mill, length):
    connection = socket.create_connection(("127.0.0.1", mill.api.port))
    head = f"POST /v1/files HTTP/1.1\r\nHost: x\r\nContent-Type: {FORM_TYPE}\r\n"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode())
    return connection


def test_an_upload_is_written_as_it_comes_and_removed_if_it_breaks_off(mill):
    before = bodies(mill)
    with open_upload(mill, 10**8) as connection:
        connection.sendall(part("file", b"x" * 2**20, "a"))
        [path] = wait_for(lambda: [p for p in bodies(mill) - before if p.stat().st_size > 2**19])
    wait_for_empty(lambda: bodies(mill) & {path}, "the upload to be removed")
    drafts = "tokenmill:{ledger}:agenda:discard"
    wait_for_equal(lambda: mill.store.client.zscore(drafts, f"bodies/{path.name}"), None, drafts)
    assert "Traceback" not in mill.api.log


def test_a_file_above_the_limit_is_refused_by_its_length_or_as_it_comes(mill):
    with open_upload(mill, 2 * MAX_FILE_BYTES) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert Form(FORM_TYPE, max_file_bytes=7).feed(FILE + END) == b"refused"
    with pytest.raises(RequestError, match="larger than 6 bytes"):
        Form(FORM_TYPE, max_file_bytes=6).feed(FILE + END)


def test_a_name_keeps_its_quotes(client):
    file = client.files.create(file=('the "best" rows', b"a"), purpose="batch")
    assert file.filename == 'the "best" rows'


def test_an_idempotency_key_gives_one_file(mill, client):
    def upload(content):
        headers = {"Idempotency-Key": "one file"}
        return client.files.create(file=("a", content), purpose="batch", extra_headers=headers)

    first = upload(b"only once, please")
    assert upload(b"only once, please") == first
    with pytest.raises(openai.ConflictError):
        upload(b"ONLY ONCE, PLEASE")
    assert [path.stat().st_size for path in bodies(mill)].count(first.bytes) == 1
    client.files.delete(first.id)
    assert upload(b"another").id != first.id


def test_json_in_place_of_a_form_is_refused(mill):
    reply = mill.http.post("/v1/files", json={"file": "a"})
    assert reply.status_code == httpx.codes.BAD_REQUEST and "multipart" in reply.text


@given(
    pieces=st.lists(st.sampled_from([b"\r\n", b"--", b"edg", b"\r", b"\x00", b"x"])),
    size=st.integers(1, 40),
)
def test_a_form_reads_the_same_in_chunks_of_any_size(pieces, size):
    content, form = b"".join(pieces), Form(FORM_TYPE)
    body = part("file", content, "a") + PURPOSE + END
    read = b"".join(form.feed(body[start : start + size]) for start in range(0, len(body), size))
    assert (read, form.finish(), form.fields) == (content, "a", {"purpose": "batch"})
