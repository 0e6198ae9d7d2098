//! Writes tar archives byte by byte, so that a test can say exactly what is in one, however odd.

const BLOCK: usize = 512;

/// How a header is laid out, and how it holds what does not fit its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// A long name is split into a prefix and a name if it can be. Whatever else is too long goes in PAX records.
    Pax,
    /// Long names are entries of their own, and large numbers are binary.
    Gnu,
    /// Like `Pax`, with a shorter prefix and fields for two more times.
    Star,
    /// Like `Pax`, with no magic number, no prefix and no device numbers.
    V7,
}

#[derive(Clone, Debug)]
pub struct TarEntry {
    pub flag: u8,
    pub name: Vec<u8>,
    pub link: Vec<u8>,
    pub content: Vec<u8>,
    /// What the header claims, if not the content's length.
    pub size: Option<i64>,
    pub mode: i64,
    pub owner: (i64, i64),
    pub modified: i64,
    /// Only GNU and STAR headers have a field for it.
    pub accessed: Option<i64>,
    pub device: (i64, i64),
    pub records: Vec<(String, Vec<u8>)>,
    pub dialect: Dialect,
}

impl TarEntry {
    /// It belongs to whoever runs the test.
    pub fn new(flag: u8, name: impl AsRef<[u8]>) -> Self {
        Self {
            flag,
            name: name.as_ref().into(),
            link: Vec::new(),
            content: Vec::new(),
            size: None,
            mode: 0o644,
            owner: (rustix::process::geteuid().as_raw().into(), rustix::process::getegid().as_raw().into()),
            modified: 1_000_000_000,
            accessed: None,
            device: (0, 0),
            records: Vec::new(),
            dialect: Dialect::Pax,
        }
    }

    pub fn file(name: impl AsRef<[u8]>, content: impl AsRef<[u8]>) -> Self {
        Self { content: content.as_ref().into(), ..Self::new(b'0', name) }
    }

    pub fn directory(name: impl AsRef<[u8]>) -> Self {
        Self::new(b'5', name).mode(0o755)
    }

    pub fn symlink(name: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Self {
        Self { link: target.as_ref().into(), ..Self::new(b'2', name) }
    }

    pub fn hard_link(name: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Self {
        Self { link: target.as_ref().into(), ..Self::new(b'1', name) }
    }

    pub fn mode(self, mode: i64) -> Self {
        Self { mode, ..self }
    }

    pub fn owner(self, uid: i64, gid: i64) -> Self {
        Self { owner: (uid, gid), ..self }
    }

    pub fn record(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.records.push((key.into(), value.as_ref().into()));
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.record(&format!("SCHILY.xattr.{name}"), value)
    }

    /// The extended headers, the header, the content and its padding.
    pub fn bytes(&self) -> Vec<u8> {
        let (prefix, name) = self.split_name();
        let (mut bytes, mut records) = (Vec::new(), Vec::new());
        for (flag, key, text) in [(b'L', "path", name), (b'K', "linkpath", &self.link[..])] {
            match self.dialect {
                _ if text.len() <= 100 => {}
                Dialect::Gnu => bytes.extend(self.extension(flag, [text, b"\0"].concat())),
                _ => records.extend(pax_record(key, text)),
            }
        }
        records.extend(self.records.iter().flat_map(|(key, value)| pax_record(key, value)));
        if !records.is_empty() {
            bytes.extend(self.extension(b'x', records));
        }
        bytes.extend(self.header(prefix, name));
        bytes.extend(&self.content);
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        bytes
    }

    fn extension(&self, flag: u8, content: Vec<u8>) -> Vec<u8> {
        Self { content, dialect: self.dialect, ..Self::new(flag, "extension") }.bytes()
    }

    fn split_name(&self) -> (&[u8], &[u8]) {
        let room = match self.dialect {
            Dialect::Pax => 155,
            Dialect::Star => 131,
            Dialect::Gnu | Dialect::V7 => 0,
        };
        let length = self.name.len();
        let slash = (1..length.min(room + 1)).find(|&at| self.name[at] == b'/' && length - at <= 101);
        match slash {
            Some(at) if length > 100 => (&self.name[..at], &self.name[at + 1..]),
            _ => (&[], &self.name),
        }
    }

    fn header(&self, prefix: &[u8], name: &[u8]) -> [u8; BLOCK] {
        let mut block = [0; BLOCK];
        let mut put = |at: usize, bytes: &[u8]| block[at..at + bytes.len()].copy_from_slice(bytes);
        put(0, &name[..name.len().min(100)]);
        put(100, &number(self.mode, 8));
        put(108, &number(self.owner.0, 8));
        put(116, &number(self.owner.1, 8));
        put(124, &number(self.size.unwrap_or(self.content.len() as i64), 12));
        put(136, &number(self.modified, 12));
        put(148, b"        ");
        put(156, &[self.flag]);
        put(157, &self.link[..self.link.len().min(100)]);
        put(329, &number(self.device.0, 8));
        put(337, &number(self.device.1, 8));
        put(345, prefix);
        let accessed = self.accessed.map(|time| number(time, 12)).unwrap_or_default();
        match self.dialect {
            Dialect::Pax => put(257, b"ustar\x0000"),
            Dialect::Gnu => {
                put(257, b"ustar  \0");
                put(345, &accessed);
            }
            Dialect::Star => {
                put(257, b"ustar\x0000");
                put(476, &accessed);
                put(508, b"tar\0");
            }
            Dialect::V7 => {}
        }
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        block
    }
}

/// The entries, and the two blocks of zeros that end an archive.
pub fn tar(entries: &[TarEntry]) -> Vec<u8> {
    let mut parts: Vec<_> = entries.iter().map(TarEntry::bytes).collect();
    parts.push(vec![0; 2 * BLOCK]);
    parts.concat()
}

/// Octal if it fits, and otherwise binary with the top bit set.
fn number(value: i64, width: usize) -> Vec<u8> {
    if (0..1 << (3 * (width - 1))).contains(&value) {
        return format!("{value:0digits$o}\0", digits = width - 1).into();
    }
    let mut binary = i128::from(value).to_be_bytes()[16 - width..].to_vec();
    binary[0] |= 0x80;
    binary
}

/// A record starts with its own length, those digits included.
fn pax_record(key: &str, value: &[u8]) -> Vec<u8> {
    let rest = [b" ", key.as_bytes(), b"=", value, b"\n"].concat();
    let length = (rest.len()..).find(|length| length.to_string().len() + rest.len() == *length).unwrap();
    [length.to_string().as_bytes(), &rest].concat()
}
