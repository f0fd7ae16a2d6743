//! Which resource a storage key belongs to.
//!
//! A key is `PREFIX/RESOURCE-PREFIX/[NAMESPACE/]NAME`. The resource prefix of a built-in is its plural with no group,
//! but for a few irregular ones; that of a custom resource is `GROUP/PLURAL`.

use std::fmt::{self, Display};
use std::str::FromStr;

/// The API server's `--etcd-prefix`, cleaned as the API server cleans it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataPrefix(String);

/// A resource as an encryption configuration names it. Displays as `secrets` or `deployments.apps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resource<'a> {
    pub plural: &'a str,
    /// Empty for the core group; `None` for a built-in newer than our table, whose key does not tell.
    pub group: Option<&'a str>,
}

/// Where an API object's key points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location<'a> {
    pub resource: Resource<'a>,
    pub namespace: Option<&'a str>,
    pub name: &'a str,
}

impl DataPrefix {
    pub fn new(prefix: &str) -> Self {
        let mut segments = Vec::new();
        for segment in prefix.split('/') {
            match segment {
                "" | "." => {}
                ".." => drop(segments.pop()),
                _ => segments.push(segment),
            }
        }
        Self(segments.iter().fold("/".to_owned(), |path, segment| path + segment + "/"))
    }

    /// With both slashes: `/registry/`.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `None` for a key outside the prefix, and for the API server's own bookkeeping, which it never encrypts.
    pub fn locate<'a>(&self, key: &'a [u8]) -> Option<Location<'a>> {
        let path = str::from_utf8(key.strip_prefix(self.0.as_bytes())?).ok()?;
        let (first, rest) = path.split_once('/')?;
        let (plural, group, rest) = match first {
            "masterleases" | "peerserverleases" | "ranges" => return None,
            "services" => match rest.split_once('/')? {
                ("specs", rest) => ("services", Some(""), rest),
                ("endpoints", rest) => ("endpoints", Some(""), rest),
                _ => return None,
            },
            group if group.contains('.') => {
                let (plural, rest) = rest.split_once('/')?;
                (plural, Some(group), rest)
            }
            _ => {
                let plural = regular_plural(first);
                (plural, built_in_group(plural), rest)
            }
        };
        let (namespace, name) = rest.split_once('/').map_or((None, rest), |(namespace, name)| (Some(namespace), name));
        Some(Location { resource: Resource { plural, group }, namespace, name })
    }

    pub fn resource<'a>(&self, key: &'a [u8]) -> Option<Resource<'a>> {
        self.locate(key).map(|location| location.resource)
    }
}

impl Default for DataPrefix {
    fn default() -> Self {
        Self::new("/registry")
    }
}

impl FromStr for DataPrefix {
    type Err = !;

    fn from_str(prefix: &str) -> Result<Self, !> {
        Ok(Self::new(prefix))
    }
}

impl Display for DataPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0[..(self.0.len() - 1).max(1)])
    }
}

impl Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group {
            None | Some("") => f.write_str(self.plural),
            Some(group) => write!(f, "{}.{group}", self.plural),
        }
    }
}

fn regular_plural(segment: &str) -> &str {
    match segment {
        "minions" => "nodes",
        "controllers" => "replicationcontrollers",
        "ingress" => "ingresses",
        "podsecuritypolicy" => "podsecuritypolicies",
        regular => regular,
    }
}

/// The group under which today's API server serves a built-in. Old data may name another in its `apiVersion`.
fn built_in_group(plural: &str) -> Option<&'static str> {
    Some(match plural {
        "configmaps" | "events" | "limitranges" | "namespaces" | "nodes" | "persistentvolumeclaims" => "",
        "persistentvolumes" | "pods" | "podtemplates" | "replicationcontrollers" | "resourcequotas" => "",
        "secrets" | "serviceaccounts" => "",
        "controllerrevisions" | "daemonsets" | "deployments" | "replicasets" | "statefulsets" => "apps",
        "cronjobs" | "jobs" => "batch",
        "horizontalpodautoscalers" => "autoscaling",
        "poddisruptionbudgets" | "podsecuritypolicies" => "policy",
        "mutatingwebhookconfigurations"
        | "mutatingadmissionpolicies"
        | "mutatingadmissionpolicybindings"
        | "validatingwebhookconfigurations"
        | "validatingadmissionpolicies"
        | "validatingadmissionpolicybindings" => "admissionregistration.k8s.io",
        "certificatesigningrequests" | "clustertrustbundles" | "podcertificaterequests" => "certificates.k8s.io",
        "leases" | "leasecandidates" => "coordination.k8s.io",
        "endpointslices" => "discovery.k8s.io",
        "flowschemas" | "prioritylevelconfigurations" => "flowcontrol.apiserver.k8s.io",
        "ingressclasses" | "ingresses" | "ipaddresses" | "networkpolicies" | "servicecidrs" => "networking.k8s.io",
        "runtimeclasses" => "node.k8s.io",
        "priorityclasses" => "scheduling.k8s.io",
        "clusterrolebindings" | "clusterroles" | "rolebindings" | "roles" => "rbac.authorization.k8s.io",
        "deviceclasses" | "devicetaintrules" | "resourceclaims" | "resourceclaimtemplates" | "resourceslices" => {
            "resource.k8s.io"
        }
        "csidrivers" | "csinodes" | "csistoragecapacities" | "storageclasses" => "storage.k8s.io",
        "volumeattachments" | "volumeattributesclasses" => "storage.k8s.io",
        "storageversions" => "internal.apiserver.k8s.io",
        "storageversionmigrations" => "storagemigration.k8s.io",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_of_a_real_api_server_maps_to_the_object_it_listed() {
        let expected = include_str!("../../tests/fixtures/kubernetes/k8s-1.34-etcd-3.5.expected.json");
        let expected: serde_json::Value = serde_json::from_str(expected).unwrap();
        let prefix = DataPrefix::default();
        for object in expected["objects"].as_array().unwrap() {
            let found = prefix.locate(object["key"].as_str().unwrap().as_bytes()).unwrap();
            assert!(found.resource.group.is_some(), "{found:?}");
            assert_eq!(found.resource.to_string(), object["resource"]);
            assert_eq!(found.namespace.unwrap_or(""), object["namespace"].as_str().unwrap_or(""));
            assert_eq!(found.name, object["name"]);
        }
    }

    #[test]
    fn bookkeeping_and_neighbours_of_the_prefix_are_no_objects() {
        let keys = ["/registry/masterleases/10.0.0.1", "/registry/ranges/serviceips", "/registry2/secrets/a/b"];
        for key in keys.into_iter().chain(["compact_rev_key", "/registry/health"]) {
            assert_eq!(DataPrefix::default().locate(key.as_bytes()), None, "{key}");
        }
    }

    #[test]
    fn a_prefix_is_cleaned_and_a_custom_resource_is_not_a_built_in() {
        let prefix = DataPrefix::new("a//b/./c/../");
        assert_eq!((prefix.as_str(), prefix.to_string().as_str()), ("/a/b/", "/a/b"));
        assert_eq!(DataPrefix::new("").to_string(), "/");
        assert_eq!(prefix.resource(b"/a/b/example.com/secrets/x").unwrap().to_string(), "secrets.example.com");
        assert_eq!(prefix.resource(b"/a/b/novelties/x").unwrap().group, None);
    }
}
