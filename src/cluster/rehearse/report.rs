//! The result of a rehearsal, as text, data or JUnit XML.

use std::fmt::{self, Display};
use std::io;
use std::time::Duration;

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};
use serde::Serialize;

use super::{Audit, Script};
use crate::cluster::roll::Binary;
use crate::error::{Error, Result};
use crate::text::{count, printable_lines};

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub passed: bool,
    pub detail: String,
    pub seconds: f64,
}

impl Check {
    pub fn new(name: impl Into<String>, outcome: Result<impl Display>, took: Duration) -> Self {
        let passed = outcome.is_ok();
        let detail = outcome.map_or_else(|error| error.to_string(), |found| found.to_string());
        Self { name: name.into(), passed, detail: detail.trim_end().into(), seconds: took.as_secs_f64() }
    }
}

#[derive(Debug, Serialize)]
pub struct Rehearsal {
    pub passed: bool,
    pub members: usize,
    pub from: Binary,
    pub target: Binary,
    pub acknowledged_writes: usize,
    pub longest_stall_ms: u64,
    pub checks: Vec<Check>,
}

impl Rehearsal {
    pub(super) fn new(script: &Script, target: Binary, mut checks: Vec<Check>, audit: Audit) -> Self {
        let longest_stall_ms = audit.longest_stall.as_millis() as u64;
        let stall = match script.max_stall {
            Some(most) if audit.longest_stall > most => {
                Err(Error::failed(format!("{longest_stall_ms} ms, above the {} ms allowed", most.as_millis())))
            }
            _ => Ok(format!("{longest_stall_ms} ms")),
        };
        let findings = [
            ("writes", audit.writes),
            ("watch", audit.watch),
            ("hashes", audit.hashes),
            ("longest write stall", stall),
        ];
        checks.extend(findings.map(|(name, outcome)| Check::new(name, outcome, Duration::ZERO)));
        Self {
            passed: checks.iter().all(|check| check.passed),
            members: script.members,
            from: script.from,
            target,
            acknowledged_writes: audit.acknowledged,
            longest_stall_ms,
            checks,
        }
    }

    pub fn write_junit(&self, out: impl io::Write) -> io::Result<()> {
        let mut xml = Writer::new_with_indent(out, ' ', 2);
        xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        let suite = format!("etcd {} to {}", self.from, self.target);
        let failures = self.checks.iter().filter(|check| !check.passed).count().to_string();
        let tests = self.checks.len().to_string();
        let attributes = [("name", suite.as_str()), ("tests", &tests), ("failures", &failures)];
        xml.create_element("testsuite").with_attributes(attributes).write_inner_content(|xml| {
            for check in &self.checks {
                let time = format!("{:.3}", check.seconds);
                let attributes = [("classname", "migrate.rehearse"), ("name", &check.name), ("time", &time)];
                xml.create_element("testcase").with_attributes(attributes).write_inner_content(|xml| {
                    // XML 1.0 has no way to hold a control character.
                    let detail = printable_lines(&check.detail);
                    let element = xml.create_element(if check.passed { "system-out" } else { "failure" });
                    element.write_text_content(BytesText::new(&detail)).map(drop)
                })?;
            }
            Ok(())
        })?;
        xml.get_mut().write_all(b"\n")
    }
}

impl Display for Rehearsal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in &self.checks {
            writeln!(f, "{}  {}: {}", if check.passed { "ok  " } else { "FAIL" }, check.name, check.detail)?;
        }
        let verdict = if self.passed { "passed" } else { "failed" };
        writeln!(f, "The rehearsal with {} {verdict}.", count(self.members, "member"))
    }
}
