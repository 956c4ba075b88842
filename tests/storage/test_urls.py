"""Sources and audio behind URLs: a real S3 server, and our own web server, both on loopback."""

import base64
import gzip

import fsspec
import numpy as np
import pytest

from kmeans.command import COMMAND as KMEANS
from manifests import prepare
from scripts.benchmarks.servers import ACCESS_KEY, LOOPBACK, SECRET_KEY, s3_environment, upload
from tests.manifests.corpora import (
    lhotse_cut,
    recording,
    refusal,
    run,
    run_check,
    run_prepare,
    splits_of,
    write,
    write_audio,
    write_corpus,
    write_lines,
)
from tests.storage.kit import assert_holds, audio_by_id, train_corpus, write_parquet, write_shar, write_webdataset
from tests.storage.web import serving
from tests.support import succeeding
from zipssl.audio.io import read_audio
from zipssl.data.corpus import Corpus
from zipssl.errors import AudioError, StorageError
from zipssl.storage.settings import StorageSettings, using_storage


def allowing(*hosts, **settings):
    return using_storage(StorageSettings(allow_hosts=hosts, **settings))


def everything_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return b"".join(gzip.decompress(each.read_bytes()) if each.suffix == ".gz" else each.read_bytes() for each in files)


@pytest.fixture(scope="module")
def archives(cuts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    write_shar(cuts, folder / "shar")
    write_webdataset(cuts, folder / "tars")
    write_parquet(cuts, folder / "plain")
    write_parquet(cuts, folder / "snappy", compression="snappy", row_group_size=2)
    return folder


@pytest.fixture
def web(tmp_path):
    with serving(tmp_path / "site") as server:
        yield server


def test_archives_in_a_bucket(archives, cuts, s3_port, tmp_path):
    upload(archives, "s3://archives/v1", s3_port)
    for name in ("shar", "tars/", "plain/train-00000-of-00001.parquet", "snappy"):
        corpus = train_corpus(tmp_path / "out", f"s3://archives/v1/{name}")
        with allowing("archives"):
            assert_holds(corpus, cuts)
    assert "--allow-hosts s3://archives" in run_check("--cuts", corpus.cuts_path).messages
    assert run_check("--cuts", corpus.cuts_path, "--allow-hosts", "s3://archives").result["faults"] == []
    assert_holds(train_corpus(tmp_path / "packed", "s3://archives/v1/tars", "--pack"), cuts)
    for secret in (ACCESS_KEY, SECRET_KEY, ".mirror"):
        assert secret.encode() not in everything_in(tmp_path)
    assert "s3://archives/v2 does not exist" in refusal(tmp_path / "none", "s3://archives/v2")
    assert "s3://archives/v1/no.tar" in refusal(tmp_path / "none", "s3://archives/v1/no.tar")
    assert "s3://absent" in refusal(tmp_path / "none", "s3://absent/corpus")


def test_wrong_keys_are_refused_at_once_and_not_shown(archives, s3_port, tmp_path, monkeypatch):
    upload(archives / "tars", "s3://locked/tars", s3_port)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    message = refusal(tmp_path / "out", "s3://locked/tars")
    assert "credentials" in message and "another-secret" not in message and "waiting" not in message


def test_a_tree_in_a_bucket_is_read_as_on_a_disk(s3_port, tmp_path):
    files = {"train/anna/a.wav": 0.5, "train/anna/a.txt": "yes", "train/bob/b b.flac": 1, "dev/c.wav": 1}
    files |= {
        "train/anna/z.txt": "lost",
        "dev/list.csv": "path,text\nc.wav,no",
        "test/clips/d.wav": 1,
        "test/clips/e.wav": 1,
    }
    root = write_corpus(
        tmp_path / "corpus", files | {"test/n.jsonl": [{"audio": "s3://tree/c/test/clips/d.wav", "text": "hi"}]}
    )
    write(root / "train/bob/bad.wav", "not audio")
    upload(root, "s3://tree/c", s3_port)
    outcome = run_prepare(tmp_path / "remote", "s3://tree/c", "--max-bad-fraction", 0.5)
    local = run_prepare(tmp_path / "local", root, "--max-bad-fraction", 0.5)
    assert splits_of(tmp_path / "remote") == splits_of(tmp_path / "local")
    assert splits_of(tmp_path / "remote")["test"] == {"d": "hi", "e": None}
    assert outcome.result["ledger"]["audio_files"] == local.result["ledger"]["audio_files"]
    assert "s3://tree/c/train/anna/z.txt" in outcome.messages and "s3://tree/c/train/bob/bad.wav" in outcome.messages
    assert ".mirror" not in outcome.messages + everything_in(tmp_path / "remote").decode(errors="replace")
    remote, local = (Corpus.of_split(tmp_path / name, "train") for name in ("remote", "local"))
    assert remote.speakers.tolist() == local.speakers.tolist()
    with allowing("s3://tree"):
        np.testing.assert_equal(audio_by_id(remote), audio_by_id(local))
    run_prepare(
        tmp_path / "one", root / "train/anna", "--dev", "s3://tree/c/dev/list.csv", "--test", "x=s3://tree/c/test"
    )
    assert splits_of(tmp_path / "one") == {"train": {"a": "yes"}, "dev": {"c": "no"}, "test_x": {"d": "hi", "e": None}}


@pytest.mark.parametrize("status", [None, 200, 301, 403])
def test_signed_urls_are_used_only_where_they_work(status, web, monkeypatch):
    bucket = f"signed-{status}".lower()
    expected = read_audio(write_audio(web.folder / bucket / "a.wav"))
    for name, value in s3_environment(web.server_port).items():
        monkeypatch.setenv(name, value)
    web.status_for = lambda _: status if "Signature=" in web.requests[-1] else None
    with allowing(bucket):
        for _ in range(6):
            np.testing.assert_array_equal(read_audio(f"s3://{bucket}/a.wav"), expected)
    num_signed = sum("Signature=" in request for request in web.requests)
    assert (num_signed, len(web.requests) - num_signed) == ((3, 6) if status else (5, 1))


def test_shards_on_a_web_server(archives, cuts, tmp_path):
    with serving(archives) as server:
        for name in ("shar/cuts.{000000..000002}.jsonl.gz", "tars/shard-{000..002}.tar"):
            corpus = train_corpus(tmp_path / "out", f"{server.url}/{name}")
            with allowing(server.url):
                assert_holds(corpus, cuts)
        summary = succeeding(prepare.COMMAND.main, f"{server.url}/{name}", "--manifest-dir", tmp_path / "out").output
        assert f"--allow-hosts {server.url}" in summary
        assert "shard-{000..099}.tar" in refusal(tmp_path / "none", f"{server.url}/tars")
        server.has_ranges = False
        with allowing(server.url), pytest.raises(StorageError, match="ignores requests for a range"):
            audio_by_id(corpus)


def test_numbered_cuts_on_a_web_server_need_no_tar(web, tmp_path):
    write_audio(web.folder / "a.wav")
    cut = lhotse_cut("a", "a", recording=recording(f"{web.url}/a.wav", kind="url"))
    write_lines(web.folder / "cuts.0001.jsonl", [cut])
    assert len(train_corpus(tmp_path / "out", f"{web.url}/cuts.0001.jsonl")) == 1


def test_googles_client_against_a_mock(archives, cuts, tmp_path, monkeypatch):
    with serving(archives) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": server.url})
        corpus = train_corpus(tmp_path / "out", "gs://speech/shar")
        with allowing("gs://speech"):
            assert_holds(corpus, cuts)


def test_a_manifest_reaches_only_the_hosts_that_were_named(web, tmp_path):
    audio = write_audio(web.folder / "a.wav")
    with serving(web.folder) as other:
        far = lhotse_cut("far", "a", recording=recording(f"{other.url}/a.wav", kind="url"))
        tracks = [{"cut": cut, "type": "MonoCut"} for cut in (lhotse_cut("near", audio), far)]
        sources = [
            write_lines(web.folder / "plain.jsonl", [far]),
            write_lines(web.folder / "mixed.jsonl", [{"id": "m", "type": "MixedCut", "tracks": tracks}]),
            write(web.folder / "list.csv", f"path\n{other.url}/elsewhere/b.wav\n"),
        ]
        for source in sources:
            for words in ([source, "--allow-hosts", LOOPBACK], [f"{web.url}/{source.name}", "--trust-manifests"]):
                assert f"--allow-hosts {other.url}" in refusal(tmp_path / "out", *words)
        for source in sources[:2]:
            with allowing(web.url, f"https://{other.url[7:]}"), pytest.raises(StorageError, match="does not name"):
                Corpus.open(source).load_audio(0)
        web.redirect_to = other.url
        message = refusal(tmp_path / "out", f"{web.url}/a.wav")
        assert f"redirects to {other.url}" in message and "hidden-word" not in message
        assert other.requests == []
        assert len(train_corpus(tmp_path / "out", f"{web.url}/a.wav", "--allow-hosts", other.url[7:])) == 1
        with allowing(other.url):
            np.testing.assert_allclose(Corpus.open(sources[1]).load_audio(0), 2 * read_audio(audio), atol=1e-6)


def test_credentials_come_from_netrc_and_never_from_a_url(web, tmp_path, monkeypatch):
    write_audio(web.folder / "a.wav")
    web.authorization = "Basic " + base64.b64encode(b"anna:hidden-word").decode()
    for url in (f"http://anna:hidden-word@{web.url[7:]}/a.wav", f"{web.url}/a.wav?token=hidden-word"):
        cuts = write_lines(tmp_path / "cuts.jsonl", [lhotse_cut("a", "a", recording=recording(url, kind="url"))])
        table = write(tmp_path / "list.jsonl", f'{{"audio_filepath": "{url}"}}')
        for words in ([url], [cuts], [table], [cuts, "--test", f"x={url}"]):
            message = refusal(tmp_path / "out", *words, "--allow-hosts", web.url)
            assert "may hold credentials" in message and "hidden-word" not in message
    assert web.requests == [] and "401" in refusal(tmp_path / "out", f"{web.url}/a.wav")
    monkeypatch.setenv("NETRC", str(write(tmp_path / "netrc", f"machine {LOOPBACK} login anna password hidden-word")))
    assert len(train_corpus(tmp_path / "out", f"{web.url}/a.wav")) == 1
    assert b"hidden-word" not in everything_in(tmp_path / "out")


def test_a_cut_of_a_long_recording_fetches_little_of_it_and_an_outage_is_no_damage(web):
    audio = write_audio(web.folder / "tape.flac", 600)
    with allowing(web.url, storage_timeout=0.3):
        for start_s in (10, 400):
            web.sent_bytes = 0
            np.testing.assert_array_equal(read_audio(f"{web.url}/tape.flac", start_s, 5), read_audio(audio, start_s, 5))
        assert web.sent_bytes < audio.stat().st_size / 8
        web.requests.clear()
        web.status_for = lambda _: 503 if len(web.requests) > 1 else None
        with pytest.raises(StorageError, match="503"):
            read_audio(f"{web.url}/tape.flac", 200, 5)


def test_one_lost_object_is_skipped_but_a_server_that_has_lost_them_all_is_down(web):
    write_audio(web.folder / "a.wav")
    with allowing(web.url, storage_timeout=0.3):
        read_audio(f"{web.url}/a.wav")
        with pytest.raises(AudioError, match="does not exist"):
            read_audio(f"{web.url}/b.wav")
        web.status_for = lambda _: 404
        with pytest.raises(StorageError, match="lost objects"):
            read_audio(f"{web.url}/b.wav")


@pytest.mark.parametrize(("lost", "error"), [("a", AudioError), ("abc", StorageError)])
def test_a_new_process_tells_a_lost_object_from_a_lost_disk(lost, error, web, tmp_path):
    cuts = [lhotse_cut(name, name, recording=recording(f"{web.url}/{name}.wav", kind="url")) for name in "abc"]
    for name in set("abc") - set(lost):
        write_audio(web.folder / f"{name}.wav")
    corpus = Corpus.open(write_lines(tmp_path / "cuts.jsonl", cuts))
    with allowing(web.url), pytest.raises(error, match=r"a\.wav"):
        corpus.load_audio([corpus.cut_id(row) for row in range(3)].index("a"))


def test_labels_from_a_flaky_server_and_then_from_the_cache_equal_local_ones(archives, tmp_path):
    def labels(name, *flags):
        words = ["--manifest-dir", tmp_path / name, "--label-dir", tmp_path / f"labels-{len(flags)}", *flags]
        outcome = run(KMEANS, *words, "--num-clusters", 4, "--num-workers", 1)
        assert outcome.status == 0, outcome.messages
        return [path.read_bytes() for path in (tmp_path / f"labels-{len(flags)}").glob("train/*.labels")]

    run_prepare(tmp_path / "local", archives / "tars")
    with serving(archives) as server:
        run_prepare(tmp_path / "remote", f"{server.url}/tars/shard-{{000..002}}.tar")
        flags = ["--allow-hosts", server.url, "--storage-cache", tmp_path / "cache"]
        server.status_for = lambda _: 500 if len(server.requests) % 3 == 0 else None
        assert labels("remote", *flags) == labels("local") != []
        server.requests.clear()
        assert labels("remote", *flags, "--storage-timeout", 1) == labels("local") and server.requests == []
