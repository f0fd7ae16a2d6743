//! Shell completions, man pages and `docs/reference.md`, all made from the definitions behind `--help`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Arg, Command};

use super::output::{Output, Verdict};
use crate::error::{IoContext, Result};

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell that is to load the script
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManualArgs {
    /// Write a man page for each command into this folder, instead of printing the reference
    #[arg(long, value_name = "DIR")]
    man_pages: Option<PathBuf>,
}

pub fn completions(args: &CompletionsArgs, mut root: Command, output: &Output) -> Result<Verdict> {
    // The generator panics when it cannot write, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut root, "migrate", &mut script);
    output.stream(|out| out.write_all(&script)).map(|()| Verdict::Done)
}

pub fn manual(args: &ManualArgs, root: Command, output: &Output) -> Result<Verdict> {
    match &args.man_pages {
        Some(folder) => std::fs::create_dir_all(folder)
            .and_then(|()| clap_mangen::generate_to(root, folder))
            .cannot("write man pages to", folder)?,
        None => output.stream(|out| reference(root, out))?,
    }
    Ok(Verdict::Done)
}

/// A help heading, and the rows of its flags.
type Group = (String, String);

fn reference(mut root: Command, out: &mut dyn Write) -> io::Result<()> {
    root = root.disable_help_subcommand(true);
    root.build();
    writeln!(out, "# Command reference\n")?;
    writeln!(out, "Generated from `--help`. To renew it, run `cargo run -- manual > docs/reference.md`.\n")?;
    writeln!(out, "A flag beats its variable, and an empty variable is unset. {}", super::EXIT_STATUS)?;
    let mut shared = Vec::new();
    describe(&mut root, &mut shared, out)?;
    shared.iter().try_for_each(|(heading, rows)| write!(out, "\n## Flags: {heading}\n{}", table(rows)))
}

/// Flags under a heading are collected in `shared`, so that each such group stands once.
fn describe(command: &mut Command, shared: &mut Vec<Group>, out: &mut dyn Write) -> io::Result<()> {
    let mut groups: Vec<Group> = Vec::new();
    let is_listed = |arg: &&Arg| !arg.is_hide_set() && !["help", "version"].contains(&arg.get_id().as_str());
    for arg in command.get_arguments().filter(is_listed) {
        let heading = arg.get_help_heading().unwrap_or_default();
        match groups.iter_mut().find(|(known, _)| known == heading) {
            Some((_, rows)) => *rows += &row(arg),
            None => groups.push((heading.into(), row(arg))),
        }
    }
    let (mut own_rows, mut links) = (String::new(), Vec::new());
    for group @ (heading, rows) in &groups {
        if !heading.is_empty() && shared.iter().all(|(known, _)| known != heading) {
            shared.push(group.clone());
        }
        if shared.contains(group) {
            links.push(format!("[{heading}](#flags-{})", heading.to_lowercase().replace(' ', "-").replace('\'', "")));
        } else {
            own_rows += rows;
        }
    }

    writeln!(out, "\n## {}\n", command.get_bin_name().unwrap_or(command.get_name()))?;
    writeln!(out, "{}\n", command.get_long_about().or(command.get_about()).cloned().unwrap_or_default())?;
    writeln!(out, "```text\n{}\n```", command.render_usage())?;
    if !own_rows.is_empty() {
        write!(out, "{}", table(&own_rows))?;
    }
    if !own_rows.is_empty() || links.len() > 1 {
        writeln!(out, "\nShared flags: {}.", links.join(", "))?;
    }
    command.get_subcommands_mut().filter(|sub| !sub.is_hide_set()).try_for_each(|sub| describe(sub, shared, out))
}

fn table(rows: &str) -> String {
    format!("\n| Argument | Variable | Meaning |\n| --- | --- | --- |\n{rows}")
}

fn row(arg: &Arg) -> String {
    let short = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    let variable = arg.get_env().map(|name| format!("`{}`", name.display())).unwrap_or_default();
    let mut meaning = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let choices = arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        let defaults = arg.get_default_values().iter().map(|value| value.display().to_string()).collect();
        let lists: [(_, Vec<_>); 2] = [("one of", choices), ("default", defaults)];
        for (label, values) in lists.iter().filter(|(_, values)| !values.is_empty()) {
            meaning += &format!(" [{label}: {}]", values.join(", "));
        }
    }
    let cell = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|");
    format!("| `{}` | {variable} | {} |\n", cell(&format!("{short}{arg}")), cell(&meaning))
}
