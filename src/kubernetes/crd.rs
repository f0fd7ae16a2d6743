//! API servers still store CustomResourceDefinitions as v1beta1, which none has served or accepted since 1.22.

use serde_json::{Map, Value, json};

/// Converts a v1beta1 definition as the API server does; leaves any other object alone.
pub fn bring_to_v1(object: &mut Value) {
    if object["apiVersion"] != "apiextensions.k8s.io/v1beta1" || object["kind"] != "CustomResourceDefinition" {
        return;
    }
    let Some(spec) = object.get_mut("spec").and_then(Value::as_object_mut) else { return };
    // What all versions have in common stands once in v1beta1, and in each of them in v1.
    let shared =
        [("validation", "schema"), ("subresources", ""), ("additionalPrinterColumns", ""), ("selectableFields", "")]
            .map(|(old, new)| (if new.is_empty() { old } else { new }, spec.remove(old)));
    let only_version = spec.remove("version");
    let versions = spec.entry("versions").or_insert(json!([{"name": only_version, "served": true, "storage": true}]));
    for version in objects_in(Some(versions)) {
        version.extend(shared.iter().filter_map(|(key, value)| Some((key.to_string(), value.clone()?))));
        for column in objects_in(version.get_mut("additionalPrinterColumns")) {
            if let Some(path) = column.remove("JSONPath") {
                column.insert("jsonPath".into(), path);
            }
        }
    }
    // The default is true in v1beta1 and false in v1.
    if spec.remove("preserveUnknownFields") != Some(false.into()) {
        spec.insert("preserveUnknownFields".into(), true.into());
    }
    if let Some(conversion) = spec.get_mut("conversion").and_then(Value::as_object_mut) {
        let webhook: Map<_, _> =
            [("webhookClientConfig", "clientConfig"), ("conversionReviewVersions", "conversionReviewVersions")]
                .into_iter()
                .filter_map(|(old, new)| Some((new.to_owned(), conversion.remove(old)?)))
                .collect();
        if !webhook.is_empty() {
            conversion.insert("webhook".into(), webhook.into());
        }
    }
    object["apiVersion"] = "apiextensions.k8s.io/v1".into();
}

fn objects_in(list: Option<&mut Value>) -> impl Iterator<Item = &mut Map<String, Value>> {
    list.and_then(Value::as_array_mut).into_iter().flatten().filter_map(Value::as_object_mut)
}
