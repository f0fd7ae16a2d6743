//! A static pod that runs etcd: its container's command, variables, image and probes.

use super::edit::{self, Entry, Splice, Syntax, quoted};
use super::rules::Setting;
use super::tree::{self, Content, Node};
use super::{Action, Change, Release, Route, Translation, shell};
use crate::error::{Error, Result};

pub fn is_one(root: &Node) -> bool {
    root.get("kind").is_some() && root.get("apiVersion").is_some()
}

pub fn image(root: &Node) -> Result<String> {
    Ok(image_node(container(root)?)?.text().unwrap_or_default().into())
}

/// The version in an image's tag, such as `etcd:3.5.21-0` or `etcd:v3.5.21`.
pub fn image_release(image: &str) -> Option<Release> {
    split_tag(image).1?.split('-').next()?.parse().ok()
}

pub fn translate(text: &str, root: &Node, route: &Route, image: Option<&str>) -> Result<Translation<String>> {
    let old_image = self::image(root)?;
    let known = |release: &Release| release.minor.supported().is_ok();
    let route = Route { from: route.from.or(image_release(&old_image).filter(known)), ..*route };
    let reread = |new: &str| entries(new, &tree::parse(new)?);
    let Translation { output, mut changes } = edit::translate(text, entries(text, root)?, &route, reread)?;

    let root = tree::parse(&output)?;
    let container = container(&root)?;
    let mut splices = Vec::new();
    let new_image = image.map_or_else(|| retag(&old_image, route.to), |image| Ok(image.into()))?;
    if new_image != old_image {
        splices.push(set_scalar(&output, image_node(container)?, &new_image));
        changes.push(Change::new("image", Action::Replaced, format!("now {new_image}")));
    }
    // A probe of a path that etcd does not serve would have the kubelet restart it for ever.
    for probe in ["livenessProbe", "readinessProbe", "startupProbe"] {
        let Some(node) = container.at(&[probe, "httpGet", "path"]) else { continue };
        let older = match node.text().and_then(|path| path.split(['?', '/']).nth(1)) {
            _ if route.to.reaches(&[(3, 4, 29), (3, 5, 11)]) => continue,
            Some("livez") => "/health?exclude=NOSPACE&serializable=true",
            Some("readyz") => "/health",
            _ => continue,
        };
        splices.push(set_scalar(&output, node, older));
        changes.push(Change::new(probe, Action::Replaced, format!("now {older}")));
    }
    Ok(Translation { output: edit::splice(&output, splices), changes })
}

fn set_scalar(text: &str, node: &Node, value: &str) -> Splice {
    let was_plain = !text[node.span.clone()].starts_with(['"', '\'']);
    let can_be_plain = value.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && !value.ends_with(':')
        && value.bytes().all(|c| c.is_ascii_alphanumeric() || b"/.-_:@?=&".contains(&c));
    (node.span.clone(), if was_plain && can_be_plain { value.into() } else { quoted(value) })
}

fn split_tag(image: &str) -> (&str, Option<&str>) {
    let image = image.split('@').next().unwrap_or_default();
    match image.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
        _ => (image, None),
    }
}

/// The same repository's image of `to`, tagged in the same style.
fn retag(image: &str, to: Release) -> Result<String> {
    let (repository, tag) = split_tag(image);
    let hint = "name the image with --image";
    let (Some(tag), Some(now)) = (tag, image_release(image)) else {
        return Err(Error::usage(format!("the tag of {image} is not a version")).hint(hint));
    };
    if now.minor == to.minor && to.patch.is_none_or(|_| now == to) {
        return Ok(image.into());
    }
    if to.patch.is_none() {
        return Err(Error::usage(format!("{to} does not say which image to run"))
            .hint(format!("give the patch too, as in {to}.4, or {hint}")));
    }
    // Kubernetes counts its builds of each version from 0; any other suffix names an architecture.
    let suffix = match tag.split_once('-') {
        Some((_, build)) if build.parse::<u32>().is_ok() => "-0".into(),
        Some((_, other)) => format!("-{other}"),
        None => String::new(),
    };
    Ok(format!("{repository}:{}{to}{suffix}", if tag.starts_with('v') { "v" } else { "" }))
}

fn image_node(container: &Node) -> Result<&Node> {
    let image = container.get("image").filter(|node| node.text().is_some_and(|image| !image.is_empty()));
    image.ok_or_else(|| Error::usage("its etcd container has no image"))
}

fn container(root: &Node) -> Result<&Node> {
    if root.get("kind").and_then(Node::text) != Some("Pod") {
        return Err(Error::usage("it is a Kubernetes object, but not a Pod").hint("give etcd's static-pod manifest"));
    }
    let containers = root.at(&["spec", "containers"]).map_or(&[][..], Node::items);
    let named = |c: &&Node| matches!(c.get("name").and_then(Node::text), Some("etcd" | "etcd-container"));
    let runs_etcd = |c: &&Node| {
        let words: Vec<_> = command(c).flat_map(|(_, item)| item.text()).flat_map(str::split_whitespace).collect();
        shell::program_among(&words).is_some()
    };
    let found = containers.iter().find(named).or_else(|| containers.iter().find(runs_etcd));
    found.ok_or_else(|| Error::usage("none of its containers is named etcd or runs it"))
}

/// Each word of a container's command line, with the list that it is in.
fn command(container: &Node) -> impl Iterator<Item = (&Node, &Node)> {
    let lists = ["command", "args"].into_iter().filter_map(|key| container.get(key));
    lists.flat_map(|list| list.items().iter().map(move |item| (list, item)))
}

fn entries(text: &str, root: &Node) -> Result<Vec<Entry>> {
    let container = container(root)?;
    let lists = || ["command", "args", "env"].into_iter().filter_map(|key| container.get(key));
    if lists().chain(lists().flat_map(Node::items)).any(|node| matches!(node.content, Content::Alias)) {
        return Err(Error::usage("its etcd container's command or variables use a YAML alias").hint("write them out"));
    }
    let items: Vec<_> = command(container).collect();
    let words: Vec<_> = items.iter().map(|(_, item)| item.text().unwrap_or_default()).collect();
    let mut found = Vec::new();
    let is_shell_option = |word: &&str| word.starts_with('-') && !word.starts_with("--") && word.ends_with('c');
    let shell_option = words.iter().position(is_shell_option).filter(|_| words[0].ends_with("sh"));
    if let Some((_, script)) = shell_option.and_then(|option| items.get(option + 1)) {
        found = script_entries(text, script)?;
    } else {
        for (place, setting) in shell::flags_among(&words) {
            let ((list, first), (_, last)) = (items[place.start], items[place.end - 1]);
            let span = first.span.start..last.span.end.max(first.span.end);
            found.push(Entry { setting, span, syntax: Syntax::Item, in_flow: list.flow });
        }
    }
    if let Some(list) = container.get("env") {
        for item in list.items() {
            let field = |key| item.get(key).and_then(Node::text);
            let value = field("value").unwrap_or(if item.get("valueFrom").is_some() { "$(valueFrom)" } else { "" });
            if let Some(setting) = field("name").and_then(|name| Setting::variable(name, value)) {
                found.push(Entry { setting, span: item.span.clone(), syntax: Syntax::EnvItem, in_flow: list.flow });
            }
        }
    }
    Ok(found)
}

/// The settings in the script of `sh -c`, found in the manifest's own bytes so that its layout stays.
fn script_entries(text: &str, script: &Node) -> Result<Vec<Entry>> {
    let quotes = usize::from(text[script.span.clone()].starts_with(['"', '\'']));
    let inside = script.span.start + quotes..script.span.end - quotes;
    let found = shell::entries(&text[inside.clone()], inside.start);
    let meant = shell::entries(script.text().unwrap_or_default(), 0);
    if !found.iter().map(|entry| &entry.setting.name).eq(meant.iter().map(|entry| &entry.setting.name)) {
        return Err(Error::refused("escapes in the script that starts etcd hide some of its flags")
            .hint("write the script as a YAML block, after `- |`"));
    }
    Ok(found)
}
