//! WAL segments (`server/storage/wal/{encoder,decoder}.go`).
//!
//! A segment is a run of frames: a little-endian length word, a record (type, CRC, data), and from 3.0 zeros up to a
//! multiple of 8, whose number is in the word's top byte. The CRC is one running CRC-32C over the data of all records.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use prost::Message;

use super::raft::{Entry, EntryRef, HardState, Metadata, SnapshotMark};
use super::wire::{Value, take_field};
use crate::error::{Error, IoContext, Result};

const METADATA: u64 = 1;
const ENTRY: u64 = 2;
const STATE: u64 = 3;
const CRC: u64 = 4;
const SNAPSHOT: u64 = 5;

const WORD: usize = 8;
/// What a disk writes whole or not at all.
const SECTOR: usize = 512;
const READ_AHEAD: usize = 256 << 10;
/// How far past its apparent end a log is searched for records that were synced.
const LONGEST_HOLE: usize = 1 << 20;

/// `SEQUENCE-INDEX.wal`, where the index is that of the first entry that can be in the segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    pub sequence: u64,
    pub index: u64,
}

impl SegmentName {
    pub fn parse(name: &str) -> Option<Self> {
        hex_pair(name.strip_suffix(".wal")?).map(|(sequence, index)| Self { sequence, index })
    }
}

impl std::fmt::Display for SegmentName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}-{:016x}.wal", self.sequence, self.index)
    }
}

pub(super) fn hex_pair(stem: &str) -> Option<(u64, u64)> {
    let number = |hex: &str| u64::from_str_radix(hex, 16).ok().filter(|_| hex.len() == 16);
    let (first, second) = stem.split_once('-')?;
    number(first).zip(number(second))
}

pub enum Record<'a> {
    Metadata(Metadata),
    Entry(EntryRef<'a>),
    State(HardState),
    Snapshot(SnapshotMark),
}

/// What reading a segment to its end showed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    /// The running CRC that it starts from, and that it ends with.
    pub crc_before: u32,
    pub crc_after: u32,
    /// Where its last whole record ends.
    pub end: u64,
    /// Whether an interrupted write follows that.
    pub torn: bool,
    /// Whether it has padding or a zero tail, which etcd 2 cannot read.
    pub padded: bool,
}

#[derive(Default)]
struct Raw<'a> {
    kind: u64,
    crc: u32,
    data: &'a [u8],
}

/// Reads the record at the front of `bytes` by its own fields, and returns the number of bytes that it takes.
fn raw_record(bytes: &[u8]) -> Option<(Raw<'_>, usize)> {
    let mut rest = bytes;
    let (1, Value::Number(kind)) = take_field(&mut rest)? else { return None };
    let (2, Value::Number(crc)) = take_field(&mut rest)? else { return None };
    let mut raw = Raw { kind, crc: crc.try_into().ok()?, data: &[] };
    if rest.first() == Some(&(3 << 3 | 2))
        && let (_, Value::Bytes(data)) = take_field(&mut rest)?
    {
        raw.data = data;
    }
    Some((raw, bytes.len() - rest.len()))
}

/// The lengths of a frame's record and of its padding.
fn frame_lengths(word: u64) -> Option<(usize, usize)> {
    let length = usize::try_from(word & (u64::MAX >> 8)).ok()?;
    match (word >> 56) as usize {
        0 => Some((length, 0)),
        top @ 0x81..=0x87 if (length + top).is_multiple_of(WORD) => Some((length, top - 0x80)),
        _ => None,
    }
}

/// A file seen through a buffer that always holds the next bytes in one piece.
struct Window<'a> {
    path: &'a Path,
    file: File,
    size: u64,
    buffer: Vec<u8>,
    start: usize,
    offset: u64,
}

impl Window<'_> {
    /// The next `wanted` bytes, or all that are left.
    fn peek(&mut self, wanted: usize) -> Result<&[u8]> {
        if self.buffer.len() - self.start < wanted {
            self.buffer.drain(..self.start);
            self.start = 0;
            let missing = ((wanted - self.buffer.len()).max(READ_AHEAD) as u64).min(self.size);
            self.buffer.reserve(missing as usize);
            (&self.file).take(missing).read_to_end(&mut self.buffer).cannot("read", self.path)?;
        }
        let available = &self.buffer[self.start..];
        Ok(&available[..wanted.min(available.len())])
    }

    fn skip(&mut self, bytes: usize) {
        self.start += bytes;
        self.offset += bytes as u64;
    }
}

/// Visits each record of a segment with its offset. Only the `last` segment may end in an interrupted write.
pub fn read_segment(path: &Path, last: bool, mut visit: impl FnMut(u64, Record<'_>) -> Result<()>) -> Result<Segment> {
    let file = File::open(path).cannot("open", path)?;
    let size = file.metadata().cannot("examine", path)?.len();
    let mut window = Window { path, file, size, buffer: Vec::new(), start: 0, offset: 0 };
    let mut segment = Segment::default();
    loop {
        let offset = window.offset;
        segment.end = offset;
        let damaged = |what: &str| Error::damaged(path, offset, what);
        let head = window.peek(WORD)?;
        let Some(word) = head.first_chunk().map(|word| u64::from_le_bytes(*word)).filter(|word| *word != 0) else {
            segment.padded |= head.len() == WORD;
            segment.torn = head.iter().any(|byte| *byte != 0);
            let rest_of_sector = window.peek(SECTOR - offset as usize % SECTOR)?;
            let stray = if segment.torn { !last } else { rest_of_sector.iter().any(|byte| *byte != 0) };
            if stray || offset == 0 {
                return Err(damaged("a record's length is missing"));
            }
            return check_nothing_follows(&mut window, 0).map(|()| segment);
        };
        let (length, padding) = frame_lengths(word).ok_or_else(|| damaged("a record has an impossible length"))?;
        segment.padded |= padding > 0;

        let whole = WORD + length + padding;
        let frame = window.peek(whole)?;
        let sound = (frame.len() == whole).then(|| raw_record(&frame[WORD..WORD + length])).flatten();
        let sound = sound.filter(|(raw, taken)| {
            let expected = if offset == 0 { raw.crc } else { crc32c::crc32c_append(segment.crc_after, raw.data) };
            *taken == length && raw.crc == expected && (raw.kind == CRC) == (offset == 0)
        });
        let Some((raw, _)) = sound else {
            if !last || offset == 0 {
                return Err(damaged("a record is cut short or fails its checksum"));
            }
            check_torn(&mut window, whole, segment.crc_after)?;
            check_nothing_follows(&mut window, whole)?;
            return Ok(Segment { torn: true, ..segment });
        };
        segment.crc_after = raw.crc;
        let record = match raw.kind {
            CRC => {
                segment.crc_before = raw.crc;
                window.skip(whole);
                continue;
            }
            METADATA => Metadata::decode(raw.data).ok().map(Record::Metadata),
            ENTRY => EntryRef::parse(raw.data).map(Record::Entry),
            STATE => HardState::decode(raw.data).ok().map(Record::State),
            SNAPSHOT => SnapshotMark::decode(raw.data).ok().map(Record::Snapshot),
            _ => None,
        };
        visit(offset, record.ok_or_else(|| damaged("a record is of no kind that etcd writes"))?)?;
        window.skip(whole);
    }
}

/// Tells an interrupted write, which ends the log, from damage, which would cost the records behind it.
///
/// etcd asks only whether the file ends in the frame or a sector of it is blank. A damaged length, or a flipped bit in
/// a value with many zeros, passes that test, so two more are made here.
fn check_torn(window: &mut Window<'_>, whole: usize, crc: u32) -> Result<()> {
    let (path, offset) = (window.path, window.offset);
    let damaged = |what: &str| Err(Error::damaged(path, offset, what));
    let bytes = window.peek(whole.saturating_add(WORD))?;
    let body = &bytes[WORD..whole.min(bytes.len())];
    let record = raw_record(body).map(|(raw, taken)| (raw.crc, crc32c::crc32c_append(crc, raw.data), taken));
    let (length, _) = frame_lengths(u64::from_le_bytes(*bytes.first_chunk().expect("peeked"))).expect("checked");
    if record.is_some_and(|(stored, computed, taken)| stored == computed && stored != crc && taken != length) {
        return damaged("a record's length is wrong");
    }
    if bytes.len() < whole {
        return Ok(());
    }
    let (first, rest) = body.split_at(body.len().min(SECTOR - (offset as usize + WORD) % SECTOR));
    if !std::iter::once(first).chain(rest.chunks(SECTOR)).any(|piece| piece.iter().all(|byte| *byte == 0)) {
        return damaged("a record fails its checksum, and not in the way that an interrupted write does");
    }
    let next = bytes[whole..].first_chunk().and_then(|word| frame_lengths(u64::from_le_bytes(*word)));
    if let (Some((stored, ..)), Some((next_length, _))) = (record, next)
        && let Some((next, _)) = raw_record(&window.peek(whole + WORD + next_length)?[whole + WORD..])
        && next.crc == crc32c::crc32c_append(stored, next.data)
    {
        return damaged("a record fails its checksum, and valid records follow it");
    }
    Ok(())
}

/// Tells the log's end from a block of zeros in its middle. etcd syncs after each batch of entries and its state, so an
/// entry beyond those shows that all before them had reached the disk.
fn check_nothing_follows(window: &mut Window<'_>, skipped: usize) -> Result<()> {
    const SYNCED: [u64; 3] = [ENTRY, STATE, ENTRY];
    let (path, offset) = (window.path, window.offset);
    let bytes = window.peek(skipped.saturating_add(LONGEST_HOLE))?;
    let mut rest = bytes.get(skipped..).unwrap_or_default();
    let (mut crc, mut seen) = (None, 0);
    // A record begins with the tag of its first field.
    while let Some(start) = rest.get(WORD..).and_then(|behind| memchr::memchr(1 << 3, behind)) {
        let (word, body) = rest[start..].split_first_chunk().expect("the tag lies behind it");
        let length = frame_lengths(u64::from_le_bytes(*word)).map(|(length, _)| length);
        let Some((raw, taken)) = raw_record(body).filter(|(_, taken)| Some(*taken) == length) else {
            rest = &rest[start + 1..];
            continue;
        };
        if crc.replace(raw.crc).is_none_or(|before| crc32c::crc32c_append(before, raw.data) != raw.crc) {
            seen = 0;
        }
        seen += usize::from(raw.kind == SYNCED[seen]);
        if seen == SYNCED.len() {
            return Err(Error::damaged(path, offset, "records are missing here, and later ones were synced"));
        }
        rest = &body[taken..];
    }
    Ok(())
}

/// The whole WAL of a member that has just taken a snapshot: the smallest that every etcd boots.
pub fn encode(metadata: Metadata, snapshot: &SnapshotMark, entries: &[Entry], state: HardState, pad: bool) -> Vec<u8> {
    let mut out = Vec::new();
    let mut crc = 0;
    let mut frame = |kind: u64, data: Vec<u8>| {
        crc = crc32c::crc32c_append(crc, &data);
        let mut record = Vec::new();
        prost::encoding::uint64::encode(1, &kind, &mut record);
        prost::encoding::uint32::encode(2, &crc, &mut record);
        if kind != CRC {
            prost::encoding::bytes::encode(3, &data, &mut record);
        }
        let padding = if pad { record.len().next_multiple_of(WORD) - record.len() } else { 0 };
        let top = if padding > 0 { 0x80 + padding as u64 } else { 0 };
        out.extend((top << 56 | record.len() as u64).to_le_bytes());
        out.extend(record);
        out.resize(out.len() + padding, 0);
    };
    frame(CRC, Vec::new());
    frame(METADATA, metadata.encode_to_vec());
    frame(SNAPSHOT, SnapshotMark::default().encode_to_vec());
    frame(SNAPSHOT, snapshot.encode_to_vec());
    entries.iter().for_each(|entry| frame(ENTRY, entry.encode_to_vec()));
    frame(STATE, state.encode_to_vec());
    out
}
