//! The things that a generated layer can contain.

use nearpull_testkit::{Dialect, TarEntry};

use super::Draft;

#[derive(Clone)]
pub struct Feature {
    pub name: &'static str,
    pub add: fn(&mut Draft),
}

macro_rules! features {
    ($($add:ident),* $(,)?) => { &[$(Feature { name: stringify!($add), add: $add }),*] };
}

/// We must accept any mix of these. Most entries have parents that the archive lists late or never.
pub const FEATURES: &[Feature] = features![
    file,
    directory,
    directory,
    whiteout,
    opaque_directory,
    hard_link,
    symlinked_parent,
    device,
    setuid,
    capability,
    xattrs,
    long_name,
    odd_name,
    pax_records,
    global_header,
    sparse_file,
    duplicate,
];

/// Most mixes of these are ones that containers/storage takes too. It refuses a path that is listed twice.
pub const ORDINARY: &[Feature] = features![
    file,
    file,
    file,
    new_directory,
    common_directory,
    common_directory,
    deletion,
    deletion,
    opaque_once,
    second_name,
    device,
    setuid,
    capability,
    pax_records,
];

/// We may decline these, and containerd may refuse them.
pub const HAZARDS: &[Feature] =
    features![clash, clash, tangled_links, tangled_links, access_control_list, odd_header];

/// `cap_net_raw=ep`
const CAPABILITY: &[u8] = b"\x01\0\0\x02\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

fn file(draft: &mut Draft) {
    let file = draft.file();
    draft.entries.push(TarEntry { flag: draft.random.below(2) as u8 * b'0', ..file });
}

fn directory(draft: &mut Draft) {
    let mut entry = TarEntry::directory(format!("./{}", draft.directory()));
    entry.flag = draft.pick(b"555\0");
    entry.size = draft.one_in(4).then_some(4096);
    if draft.one_in(2) {
        entry = entry.xattr(draft.pick(&["user.one", "user.two"]), draft.random.number().to_string());
    }
    draft.add(entry);
}

fn new_directory(draft: &mut Draft) {
    let path = draft.new_path();
    draft.add(TarEntry::directory(&path).xattr("user.one", "y"));
    let link = draft.vary(TarEntry::symlink(format!("{path}/{}", "long".repeat(40)), "../a"));
    draft.entries.push(TarEntry { modified: 1_500_000_000, accessed: None, ..link });
}

fn add_once(draft: &mut Draft, entry: TarEntry) {
    if draft.entries.iter().all(|it| it.name != entry.name) {
        draft.add(entry);
    }
}

fn common_directory(draft: &mut Draft) {
    let entry = TarEntry::directory(format!("./{}", draft.directory()));
    add_once(draft, entry);
}

fn opaque_once(draft: &mut Draft) {
    let marker = TarEntry::file(format!("{}.wh..wh..opq", draft.directory()), "");
    add_once(draft, marker);
}

fn second_name(draft: &mut Draft) {
    let (file, link) = (draft.file(), draft.new_path());
    let link = draft.vary(TarEntry::hard_link(link, &file.name));
    draft.entries.extend([file, link]);
}

fn deletion(draft: &mut Draft) {
    let path = draft.new_path().replace('n', ".wh.n");
    draft.add(TarEntry::file(path, ""));
}

fn whiteout(draft: &mut Draft) {
    let (path, content) = (draft.new_path(), draft.content());
    if draft.base && draft.one_in(2) {
        draft.add(TarEntry::file(&path, ""));
    }
    draft.add(TarEntry::file(path.replace('n', ".wh.n"), content));
    if draft.one_in(4) {
        draft.add(TarEntry::directory(path));
    }
}

fn opaque_directory(draft: &mut Draft) {
    let marker = TarEntry::file(format!("{}.wh..wh..opq", draft.directory()), "");
    // In the first layer we accept it only before any unlisted parent.
    match draft.base {
        true if draft.entries.iter().any(|entry| entry.name.ends_with(b".opq")) => {}
        true => draft.entries.insert(0, marker),
        false => draft.add(marker),
    }
}

fn hard_link(draft: &mut Draft) {
    let (target, link, content) = (draft.new_path(), draft.new_path(), draft.content());
    let kinds =
        [TarEntry::file(&target, content), TarEntry::symlink(&target, "/a"), TarEntry::new(b'6', &target)];
    let (entry, prefix) = (draft.pick(&kinds), draft.pick(&["", "/", "./", "../"]));
    draft.add(entry);
    draft.add(TarEntry::hard_link(link, format!("{prefix}{target}")));
}

/// The link is in the root, so that the same name is sometimes a link below and an unlisted parent above.
fn symlinked_parent(draft: &mut Draft) {
    let link = draft.pick(&["lib", "bin", "run"]);
    if !draft.entries.iter().any(|entry| entry.name.starts_with(link.as_bytes())) && !draft.one_in(3) {
        let target = format!("{}{}", draft.pick(&["/", "./", "../", "../../"]), draft.directory());
        draft.add(TarEntry::symlink(link, target));
    }
    let (file, directory, second_name) = (draft.new_path(), draft.directory(), draft.new_path());
    draft.add(TarEntry::file(format!("{link}/{file}"), "through a link"));
    draft.add(TarEntry::directory(format!("{link}/{directory}a")));
    draft.add(TarEntry::hard_link(second_name, format!("{link}/{file}")));
}

/// The numbers are among those that Linux keeps for local use, and no test opens a device.
fn device(draft: &mut Draft) {
    let entry = TarEntry::new(draft.pick(b"346"), draft.new_path());
    let device = draft.pick(&[(0, 0), (60, 3), (120, 256), (4095, 1_048_575)]);
    draft.add(TarEntry { device, ..entry });
}

fn setuid(draft: &mut Draft) {
    let file = draft.file().mode(draft.pick(&[0o4755, 0o2755, 0o2644, 0o6711, 0o7777]));
    let link = TarEntry {
        flag: b'1',
        name: draft.new_path().into(),
        link: file.name.clone(),
        content: Vec::new(),
        ..file.clone()
    };
    draft.entries.push(file);
    draft.entries.extend(draft.random.number().is_multiple_of(2).then_some(link));
}

fn capability(draft: &mut Draft) {
    let file = draft.file().xattr("security.capability", CAPABILITY);
    let link = TarEntry::hard_link(draft.new_path(), &file.name).owner(file.owner.0, file.owner.1);
    let link = draft.pick(&[None, Some(link.clone()), Some(link.xattr("security.capability", CAPABILITY))]);
    draft.entries.extend([file].into_iter().chain(link));
}

fn xattrs(draft: &mut Draft) {
    let path = draft.new_path();
    let kinds = [
        TarEntry::file(&path, ""),
        TarEntry::directory(&path),
        TarEntry::symlink(&path, "a"),
        TarEntry::new(b'6', &path),
    ];
    let mut entry = draft.pick(&kinds);
    for _ in 0..3 {
        let names =
            ["user.one", "user.two", "trusted.overlay.opaque", "security.test", "com.apple.quarantine"];
        entry = entry.xattr(draft.pick(&names), draft.pick(&[&b"y"[..], b"", b"two\nlines=\0\xff"]));
    }
    draft.add(entry);
}

fn long_name(draft: &mut Draft) {
    let (directory, length) = ("d".repeat(draft.pick(&[60, 99, 100, 255])), draft.pick(&[40, 97, 250]));
    let path = format!("{}{}", format!("{directory}/").repeat(draft.pick(&[1, 2, 9])), "f".repeat(length));
    let (symlink, hard_link) = (draft.new_path(), draft.new_path());
    draft.add(TarEntry::file(&path, "long"));
    draft.add(TarEntry::symlink(symlink, &path));
    draft.add(TarEntry::hard_link(hard_link, &path));
}

fn odd_name(draft: &mut Draft) {
    let before = draft.pick(&["/", "//", "./", "../", "x/../", "../../../", "a/./b//"]);
    let name = draft.pick(&[
        &b" "[..],
        b"...",
        b"\xff\xfe",
        b"new\nline",
        b"back\\slash",
        "żółć".as_bytes(),
        b"x.wh.y",
        b"slash/",
    ]);
    let directory = draft.directory();
    draft.add(TarEntry::file([before.as_bytes(), directory.as_bytes(), name].concat(), "odd"));
    let root = draft.pick(&["", ".", "/", "..", "a/.."]);
    draft.add(TarEntry::file(root, "ignored"));
}

fn pax_records(draft: &mut Draft) {
    let mut file = draft.file();
    let (path, size) = (draft.new_path(), file.content.len().to_string());
    if draft.one_in(2) {
        file = TarEntry { size: Some(3), ..file.record("size", size) };
    }
    for _ in 0..4 {
        let (key, value) = match draft.random.below(5) {
            0 => ("path", draft.pick(&[path.as_str(), ""])),
            1 => (draft.pick(&["uid", "gid"]), draft.pick(&["7", "+8", "0009", "4000000000", ""])),
            2 => (
                draft.pick(&["uname", "gname", "comment", "SCHILY.dev", "LIBARCHIVE.xattr.user.a"]),
                "daemon",
            ),
            _ => {
                let times = [
                    "1.5",
                    "12.",
                    "-0.5",
                    "1400000000.1234567891",
                    "9223372036.854775807",
                    "9223372036.854775808",
                ];
                (draft.pick(&["mtime", "atime", "ctime"]), draft.pick(&times))
            }
        };
        file = file.record(key, value);
    }
    // With both, the GNU name wins.
    if draft.one_in(4) {
        file = TarEntry { name: [&file.name[..], &[b'g'; 120]].concat(), dialect: Dialect::Gnu, ..file };
    }
    draft.entries.push(file);
}

fn global_header(draft: &mut Draft) {
    let header = TarEntry::new(b'g', draft.new_path());
    draft.add(TarEntry { content: b"11 uid=123\n11 mtime=7\n".into(), ..header });
}

fn sparse_file(draft: &mut Draft) {
    let (mut fragments, mut end, mut content) = (Vec::new(), 0, Vec::new());
    for _ in 0..draft.pick(&[1, 3, 60]) {
        let (offset, length) = (end + draft.pick(&[0, 1, 512, 70_000]), draft.pick(&[0, 1, 512, 700]));
        content.extend(std::iter::repeat_n(draft.random.number() as u8, length));
        fragments.push([offset, length].map(|number| number.to_string()));
        end = offset + length;
    }
    let (size, count) = ((end + draft.pick(&[0, 9000])).to_string(), fragments.len().to_string());
    let file = TarEntry { content, ..draft.file() };
    let entry = match draft.random.below(3) {
        0 => {
            let file = file.record("GNU.sparse.size", size).record("GNU.sparse.numblocks", count);
            fragments.iter().fold(file, |file, [offset, length]| {
                file.record("GNU.sparse.offset", offset).record("GNU.sparse.numbytes", length)
            })
        }
        1 => file
            .record("GNU.sparse.size", size)
            .record("GNU.sparse.numblocks", count)
            .record("GNU.sparse.name", draft.new_path())
            .record("GNU.sparse.map", fragments.concat().join(",")),
        _ => {
            let mut map = format!("{count}\n{}\n", fragments.concat().join("\n")).into_bytes();
            map.resize(map.len().next_multiple_of(512), 0);
            TarEntry { content: [map, file.content.clone()].concat(), ..file }
                .record("GNU.sparse.major", "1")
                .record("GNU.sparse.minor", "0")
                .record("GNU.sparse.name", draft.new_path())
                .record("GNU.sparse.realsize", size)
        }
    };
    draft.entries.push(entry);
}

fn duplicate(draft: &mut Draft) {
    let (path, content, other) = (draft.new_path(), draft.content(), draft.file());
    let kinds = [
        TarEntry::file(&path, content),
        TarEntry::symlink(&path, "/a"),
        TarEntry::hard_link(&path, &other.name),
        TarEntry::new(b'6', &path),
        TarEntry::directory(&path),
    ];
    draft.entries.push(other);
    for entry in [draft.pick(&kinds[..4]), draft.pick(&kinds)] {
        draft.add(entry);
    }
}

/// Something else under the name of a directory, or a whiteout for one.
fn clash(draft: &mut Draft) {
    let (directory, name) = (draft.directory(), draft.pick(&["a", "b", "c", "n1"]));
    let (path, target) = (format!("{directory}{name}"), format!("{}n1", draft.directory()));
    let kinds = [
        TarEntry::file(&path, ""),
        TarEntry::hard_link(&path, target),
        TarEntry::new(b'g', &path),
        TarEntry::file(format!("{directory}.wh.{name}"), ""),
        TarEntry::directory(format!("{directory}.wh.{name}")),
        TarEntry::file(format!("{directory}.wh..wh..opq"), ""),
        TarEntry::file(format!("{directory}.wh..wh.plnk/1"), ""),
    ];
    let entry = draft.pick(&kinds);
    draft.add(entry);
}

/// Links to links, links in a circle, and links that change while entries pass through them.
fn tangled_links(draft: &mut Draft) {
    let path = |draft: &mut Draft| {
        let names =
            (0..=draft.random.below(2)).map(|_| draft.pick(&["x", "y", "z", "x", "y", "a", "..", "."]));
        names.collect::<Vec<_>>().join("/")
    };
    for _ in 0..2 {
        let (link, target) =
            (format!("{}{}", draft.pick(&["", "", "a/"]), draft.pick(&["x", "y", "z"])), path(draft));
        let start = draft.pick(&["", "/"]);
        let inside = format!("{}/{}", path(draft), draft.pick(&["e", "b/e"]));
        let entry = draft.pick(&[TarEntry::file(format!("{inside}f"), ""), TarEntry::directory(inside)]);
        draft.add(TarEntry::symlink(link, format!("{start}{target}")));
        draft.add(entry);
    }
}

fn access_control_list(draft: &mut Draft) {
    // Version 2, then a tag, permissions and an ID for the owner, user 1000, the group, the mask and others.
    let rules =
        [(0x01, 7, u32::MAX), (0x02, 6, 1000), (0x04, 5, u32::MAX), (0x10, 7, u32::MAX), (0x20, 1, u32::MAX)];
    let rules = rules.map(|(tag, permissions, id)| [[tag, 0, permissions, 0], id.to_le_bytes()].concat());
    let name = draft.pick(&["system.posix_acl_access", "system.posix_acl_default"]);
    let entry =
        TarEntry::directory(draft.directory()).xattr(name, [vec![2, 0, 0, 0], rules.concat()].concat());
    draft.add(entry);
}

fn odd_header(draft: &mut Draft) {
    let (file, path) = (draft.file(), draft.new_path());
    let extension = |flag, content: &str| TarEntry { flag, ..TarEntry::file("extension", content) };
    let kinds = [
        TarEntry { flag: draft.pick(b"7SDV"), dialect: Dialect::Gnu, ..file.clone() },
        TarEntry { device: (4096, 1 << 32), ..TarEntry::new(b'3', &path) },
        TarEntry { size: Some(-1), ..TarEntry::directory(&path) },
        TarEntry { modified: i64::MAX, ..file.clone() },
        file.clone().owner(-1, 1 << 32),
        file.clone().record("mtime", ".5"),
        file.clone().record("GNU.sparse.major", "2"),
        file.xattr("security.capability", "short"),
        TarEntry::symlink(&path, ""),
        // These apply to whatever entry comes next.
        extension(b'x', "11 uid=123\n"),
        extension(b'L', "renamed\0"),
        extension(b'K', "retargeted"),
    ];
    let entry = draft.pick(&kinds);
    draft.entries.push(entry);
}
