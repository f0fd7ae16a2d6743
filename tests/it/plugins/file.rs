//! The steps file as people write it.

use super::*;

const FILE: &str = "steps:
  - name: move
    plugin: rename-prefix
    config:
      from: /app/
      to: /new/
    at: \"3.5\"
";

#[test]
fn crlf_a_bom_and_an_unquoted_version_mean_the_same_step() {
    let site = Site::holding(&[("/app/a", "1")]);
    let messy = format!("\u{feff}{}", FILE.replace("\"3.5\"", "3.5").replace('\n', "\r\n"));
    site.write("steps.yaml", messy);
    site.offline(&["apply"]).ok().says("1 key added");
    let reordered = "{at: v3.5, config: {to: /new/, from: /app/}, plugin: rename-prefix, name: move}";
    assert_eq!(states(&site.steps(&[reordered]).offline(&["status", "-o", "json"]).ok()), ["applied"]);
    site.write("steps.yaml", FILE);
    assert_eq!(states(&site.offline(&["status", "-o", "json"]).ok()), ["applied"]);
    assert_eq!(site.served(V3_5), map(&[("/new/a", "1")]));
}

#[test]
fn a_mistake_is_an_error_that_points_to_its_line() {
    let site = Site::holding(&[("/app/a", "1")]);
    for (right, wrong, line, says) in [
        ("steps:", "step:", 1, "`step`"),
        ("name: move", "name: a/b", 2, "cannot be a step's name"),
        ("plugin:", "plugn:", 3, "`plugn`"),
        ("rename-prefix", "rename-prefx", 3, "no bundled plugin"),
        ("rename-prefix", "absent.wasm", 3, "cannot read"),
        ("to: /new/", "too: /new/", 6, "unknown field `too`"),
        ("to: /new/", "to: 5", 6, "`to`: invalid type"),
        ("from: /app/", "from: [/app/]", 5, "`from`: invalid type"),
        ("      to: /new/\n", "", 2, "missing field `to`"),
        ("rename-prefix", "attach-lease", 5, "unknown field `from`"),
        ("to: /new/", "to: /app/", 5, "must differ"),
        ("\"3.5\"", "latest", 7, "not a version"),
        ("\"3.5\"", "3.50", 7, "3.50 is not a version that"),
        ("at: \"3.5\"", "timeout: 5", 7, "not a duration"),
        ("    at: \"3.5\"", "  - {name: move, plugin: attach-lease}", 7, "a second step is named move"),
    ] {
        site.write("steps.yaml", FILE.replace(right, wrong));
        site.offline(&["apply"]).exits(2).says(says).says("steps.yaml").says(&format!("line {line}"));
    }
}

#[test]
fn an_empty_file_is_no_list_of_steps_and_a_no_break_space_is_named() {
    let site = Site::holding(&[("/app/a", "1")]);
    for (text, code, says) in
        [("", 2, "steps.yaml"), (&FILE.replace("name: ", "name:\u{a0}"), 2, "U+00A0"), ("steps:\n", 0, "Nothing to do")]
    {
        site.write("steps.yaml", text);
        site.offline(&["apply"]).exits(code).says(says);
    }
}
