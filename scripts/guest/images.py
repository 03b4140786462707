"""What a guest boots from: a kernel, an initramfs, and programs that the host lacks."""

import lzma
import shutil
import stat
from pathlib import Path

from guest import call
from guest.debian import Archive, cached

# Enough to reach the host's files. The kernel loads any other module from there, on demand.
BOOT_MODULES = "virtio_pci virtio_console virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4"
# Drivers for real hardware are most of a kernel package, and depmod would read them all.
KEPT_DRIVERS = {"block", "char", "net", "vhost", "virtio"}
FOREIGN_PACKAGES = (
    "base-files bash coreutils dash grep kmod libc-bin libseccomp2 python3 sed util-linux"
)
XZ_MAGIC = b"\xfd7zXZ\0"


def kernel(series: str, arch: str) -> Path:
    """A folder that holds `kernel`, `initramfs` and `lib/modules`."""

    def build(folder: Path) -> None:
        with Archive(arch) as archive:
            archive.unpack([archive.kernel_package(series), "busybox-static"], folder)
        (modules,) = (folder / "lib/modules").iterdir()
        _drop_hardware_drivers(modules / "kernel")
        call("depmod", "--basedir", folder, modules.name)
        image = (folder / f"boot/vmlinuz-{modules.name}").read_bytes()
        (folder / "kernel").write_bytes(_decompressed(image))
        files = _boot_modules(folder, modules.name)
        files["busybox"] = next(folder.glob("**/bin/busybox")).read_bytes()
        (folder / "initramfs").write_bytes(cpio(files))

    return cached(f"linux-{series}-{arch}", build)


def docker() -> Path:
    """Docker, unpacked, because installing it would start a daemon on the host."""

    def build(folder: Path) -> None:
        with Archive("amd64") as archive:
            archive.unpack(["docker.io", "containerd", "tini", "apparmor"], folder)

    return cached("docker", build)


def foreign_root(arch: str) -> Path:
    """A small root with Python, for a guest that cannot run the host's programs."""

    def build(folder: Path) -> None:
        with Archive(arch) as archive:
            archive.unpack(FOREIGN_PACKAGES.split(), folder, dependencies=True)
        for name in ("bin", "sbin", "lib"):  # Merge /usr, as an installed system has it.
            call("cp", "--archive", "--link", folder / name, folder / "usr")
            shutil.rmtree(folder / name)
            (folder / name).symlink_to(f"usr/{name}")
        (folder / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (folder / "etc/group").write_text("root:x:0:\n")
        # Bytecode is portable, and compiling it under emulation would take most of each run.
        call("/usr/bin/python3", "-m", "compileall", "-q", *folder.glob("usr/lib/python3.*"))

    return cached(f"root-{arch}", build)


def cpio(files: dict[str, bytes]) -> bytes:
    """Executable files in one folder, as a "newc" archive. The kernel reads several in a row."""
    archive = bytearray()
    for inode, (name, content) in enumerate([*files.items(), ("TRAILER!!!", b"")], start=1):
        fields = [inode, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1]
        header = "070701" + "".join(f"{field:08x}" for field in [*fields, 0])
        for part in (f"{header}{name}\0".encode(), content):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)


def _drop_hardware_drivers(modules: Path) -> None:
    unwanted = [path for path in modules.glob("drivers/*") if path.name not in KEPT_DRIVERS]
    for path in [*unwanted, *modules.glob("drivers/net/*"), modules / "sound"]:
        if path.is_dir():
            shutil.rmtree(path)


def _decompressed(image: bytes) -> bytes:
    """QEMU can boot the ELF file inside an x86 xz image, which saves seconds of emulated xz."""
    start = image.find(XZ_MAGIC, 0, 1 << 16)
    if start < 0:
        return image
    return lzma.LZMADecompressor().decompress(image[start:])


def _boot_modules(folder: Path, release: str) -> dict[str, bytes]:
    """The boot modules and what they need, named so that they sort in loading order."""
    options = ["--dirname", folder, "--set-version", release, "--config", "/dev/null"]
    plan = call("modprobe", *options, "--show-depends", "--all", *BOOT_MODULES.split())
    lines = [line for line in plan.splitlines() if line.startswith("insmod ")]
    paths = dict.fromkeys(Path(line.removeprefix("insmod ").strip()) for line in lines)
    files = {}
    for position, path in enumerate(paths):
        content = path.read_bytes()
        name = f"{position:02}-{path.name.removesuffix('.xz')}"
        files[name] = lzma.decompress(content) if path.suffix == ".xz" else content
    return files
