import os

from jail.host.removal import remove_tree


def test_a_deep_locked_tree_goes_and_no_link_is_followed(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/canary").touch()
    fd = os.open(tmp_path, os.O_RDONLY)
    for _ in range(1500):  # past PATH_MAX, the recursion limit and the usual limit on descriptors
        os.mkdir("deep", dir_fd=fd)
        inner = os.open("deep", os.O_RDONLY, dir_fd=fd)
        os.symlink(tmp_path / "outside", "link", dir_fd=inner)
        os.mkdir("locked", dir_fd=inner)
        os.mkfifo("locked/fifo", dir_fd=inner)
        os.chmod("locked", 0, dir_fd=inner)
        os.close(fd)
        fd = inner
    os.close(fd)
    (tmp_path / "deep").chmod(0)
    (tmp_path / "link").symlink_to("outside")
    for name in ("deep", "link", "missing"):
        remove_tree(str(tmp_path / name))
    assert os.listdir(tmp_path) == ["outside"] and os.listdir(tmp_path / "outside") == ["canary"]
