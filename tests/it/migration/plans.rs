//! Runs the planner on each case in `tests/scenarios/plans.txt`.

use etcd_migrate::format::raft::Id;
use etcd_migrate::member::VersionFile;
use etcd_migrate::plan::{Found, Goal, Scope, plan};
use etcd_migrate::version::{Feature, parse_version};

fn choice<T: clap::ValueEnum>(word: &str) -> T {
    T::from_str(word, false).unwrap()
}

fn found(words: &str) -> Found {
    let mut words = words.split(' ');
    let mut found = Found::new(words.next().unwrap().parse().unwrap());
    for word in words {
        match word {
            "v2" => found.v2.keys = 10,
            "v2-directories" => found.v2.directories = 1,
            "foreign" => found.v2.outside_prefix = Some("/flannel/config".into()),
            "clash" => found.v2.clashes = Some("/registry/a".into()),
            "v3" => found.v3_in_use = true,
            "auth" => found.v3_auth_enabled = true,
            "one-of-several" => found.scope = Scope::OneOfSeveral,
            "whole-cluster" => found.scope = Scope::WholeCluster,
            "zombie" => (found.drift.any, found.drift.zombies) = (true, vec![Id(0xbad)]),
            "v2-entries" => drop(found.files_need.insert(Feature::V2ClusterEntries)),
            "v2-entries-unapplied" => drop(found.tail_needs.insert(Feature::V2ClusterEntries)),
            "index-never-saved" => drop(found.files_forbid.insert(Feature::SnapDbSwap)),
            "directory-ttl" => drop(found.files_forbid.insert(Feature::RejectsDirectoryTtlUpdate)),
            "corrupt" => drop(found.holds.insert(Feature::CorruptAlarm, "bad".into())),
            recorded => {
                let (version, storage) = recorded.split_once('/').unwrap();
                found.recorded =
                    Some(VersionFile { version: parse_version(version).unwrap(), storage: choice(storage) });
            }
        }
    }
    found
}

fn goal(words: &str) -> Goal {
    let mut words = words.split(' ');
    let mut goal = Goal::new(parse_version(words.next().unwrap()).unwrap());
    for word in words {
        if word.starts_with("etcd") { goal.storage = Some(choice(word)) } else { goal.v2_data = Some(choice(word)) }
    }
    goal
}

#[test]
fn each_scenario_gives_its_plan() {
    for scenario in include_str!("../../scenarios/plans.txt").split("\n\n") {
        let mut lines = scenario.lines().filter(|line| !line.starts_with('#'));
        let Some((from, to)) = lines.next().map(|line| line.split_once(" => ").unwrap()) else { continue };
        let plan = plan(&found(from), &goal(to));
        let mut printed: Vec<_> = plan.blockers.iter().map(|blocker| format!("refused: {}", blocker.reason)).collect();
        if printed.is_empty() {
            printed.extend(plan.steps.iter().map(ToString::to_string));
            printed.push(format!("{} {}", if plan.rewrite { "rewrite as" } else { "record" }, plan.target));
        }
        assert_eq!(printed, lines.map(str::trim).collect::<Vec<_>>(), "{from} => {to}");
    }
}
