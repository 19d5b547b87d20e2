import io
import random

import httpx
import pytest
from e2b import (
    AuthenticationException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
)

DATA = random.Random(1).randbytes(1 << 19) + bytes(1 << 19)


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=["form", "raw", "gzip"])
def test_write_and_read(shared, folder, options):
    path = f"{folder}/a dir/größe 100%+&.bin"
    written = shared.files.write(path, io.BytesIO(DATA), **options)
    assert (written.path, written.name, written.type) == (path, "größe 100%+&.bin", FileType.FILE)
    assert shared.files.read(path, format="bytes", gzip="gzip" in options) == DATA
    shared.files.write(path, "", **options)
    assert shared.files.read(path) == ""


def test_write_many_and_list(shared, folder):
    paths = [f"{folder}/{name}" for name in ("a", "b/c", "b/d/e")]
    written = shared.files.write_files([{"path": path, "data": path} for path in paths])
    assert [entry.path for entry in written] == paths
    assert [shared.files.read(path) for path in paths] == paths
    assert [(entry.name, entry.type) for entry in shared.files.list(folder)] == [
        ("a", FileType.FILE),
        ("b", FileType.DIR),
    ]
    assert [entry.name for entry in shared.files.list(folder, depth=2)] == ["a", "b", "c", "d"]


def test_names_that_a_form_escapes(shared, folder):
    names = ['a"b', "c\\d", "e\tf\ng", "50%20off"]
    shared.files.write_files([{"path": f"{folder}/{name}", "data": name} for name in names])
    shared.files.write(f"{folder}/h%22i", "alone")
    assert {entry.name for entry in shared.files.list(folder)} == {*names, "h%22i"}


def test_info(shared, folder):
    shared.files.write(f"{folder}/file", "12345")
    shared.commands.run("ln -s file link; touch -d @1700000000 file", cwd=folder)
    info = shared.files.get_info(f"{folder}/file")
    assert (info.size, info.mode, info.permissions, info.owner, info.group) == (5, 0o644, "-rw-r--r--", "user", "user")
    assert info.modified_time.timestamp() == 1700000000
    link = shared.files.get_info(f"{folder}/link")
    assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.FILE)
    assert link.symlink_target == f"{folder}/file"


def test_make_rename_and_remove(shared, folder):
    assert shared.files.make_dir(f"{folder}/a/b")
    assert not shared.files.make_dir(f"{folder}/a/b")
    assert shared.files.rename(f"{folder}/a", f"{folder}/c/d").path == f"{folder}/c/d"
    assert shared.files.exists(f"{folder}/c/d/b")
    assert not shared.files.exists(f"{folder}/a")
    shared.files.remove(folder)
    assert not shared.files.exists(folder)
    shared.files.remove(folder)


def test_metadata(shared, folder):
    path = f"{folder}/file"
    assert shared.files.write(path, "1", metadata={"Origin": "a test"}).metadata == {"origin": "a test"}
    assert shared.files.get_info(path).metadata == shared.files.list(folder)[0].metadata == {"origin": "a test"}
    shared.files.write(path, "2")
    assert not shared.files.get_info(path).metadata


def test_the_user_decides_home_and_owner(shared):
    assert shared.files.write("mine", "1").path == "/home/user/mine"
    assert shared.files.write("~/mine", "2", user="root").path == "/root/mine"
    assert shared.files.get_info("mine", user="root").owner == "root"
    for call in (shared.files.read, shared.files.list, lambda path, user: shared.files.write(path, "", user=user)):
        with pytest.raises(AuthenticationException, match="nobody-here"):
            call("/tmp", user="nobody-here")


def test_errors(shared, folder):
    for call in (shared.files.read, shared.files.get_info, shared.files.list, lambda p: shared.files.rename(p, "x")):
        with pytest.raises(FileNotFoundException, match=folder):
            call(folder)
    with pytest.raises(InvalidArgumentException, match="directory"):
        shared.files.read("/tmp")
    with pytest.raises(InvalidArgumentException, match="metadata"):
        shared.files.write(folder, "", metadata={"big": "x" * 5000})


def test_a_full_disk(shared):
    mount = "import ctypes; exit(ctypes.CDLL(None).mount(b'', b'/mnt', b'tmpfs', 0, b'size=64k'))"
    shared.commands.run(mount, shell=["/usr/bin/python3", "-c"], user="root")
    with pytest.raises(NotEnoughSpaceException):
        shared.files.write("/mnt/file", DATA)


def test_signed_urls_need_no_headers(shared, folder):
    path = f"{folder}/a b+c"
    assert httpx.post(shared.upload_url(path, use_signature_expiration=3600), files={"file": DATA}).status_code == 200
    assert httpx.get(shared.download_url(path)).content == DATA
    assert httpx.get(shared.download_url(path, user="root"), headers={"Range": "bytes=5-9"}).content == DATA[5:10]

    expired = httpx.get(shared.download_url(path, use_signature_expiration=-3600))
    assert (expired.status_code, expired.json()) == (401, {"code": 401, "message": "signature is already expired"})
    assert httpx.get(httpx.URL(shared.download_url(path)).copy_set_param("path", "/etc/hostname")).status_code == 401
    assert httpx.post(shared.download_url(path), files={"file": b"changed"}).status_code == 401
