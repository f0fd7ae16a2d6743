//! Times `migrate` beside its peers, in one run. `scripts/bench [NAME...]` runs the named groups, or all but `shapes`.

mod cluster;
mod data;
mod encryption;
mod measure;
mod migration;
mod shapes;
mod steps;
#[path = "../../tests/it/support/mod.rs"]
pub mod support;

/// Each is `(name, whether it runs by default, the benchmark)`.
const GROUPS: &[(&str, bool, fn())] = &[
    ("upgrade", true, migration::upgrade),
    ("rollback", true, migration::rollback),
    ("convert", true, migration::convert),
    ("verify", true, migration::verify),
    ("encryption", true, encryption::offline),
    ("encryption-online", true, encryption::online),
    ("steps", true, steps::offline),
    ("steps-online", true, steps::online),
    ("roll", true, cluster::roll),
    ("shapes", false, shapes::run_all),
];

fn main() {
    let named: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if let Some(unknown) = named.iter().find(|name| GROUPS.iter().all(|(group, ..)| group != name)) {
        let known: Vec<_> = GROUPS.iter().map(|(name, ..)| *name).collect();
        eprintln!("error: there is no benchmark {unknown}; there are {}", known.join(", "));
        std::process::exit(2);
    }
    for (name, by_default, run) in GROUPS {
        if named.iter().any(|wanted| wanted == name) || named.is_empty() && *by_default {
            println!("\n## {name}");
            run();
        }
    }
}
