use super::*;

/// One ConfigMap in each encoding: name `a`, generation 7, data `k: <v>`.
fn samples() -> [Vec<u8>; 3] {
    let json = b"{\"kind\":\"ConfigMap\",\"apiVersion\":\"v1\",\"metadata\":{\"name\":\"a\",\"generation\":7},\
        \"data\":{\"k\":\"\\u003cv\\u003e\"},\"x\":1.50}\n";
    let protobuf = b"k8s\0\x0a\x0f\x0a\x02v1\x12\x09ConfigMap\
        \x12\x11\x0a\x05\x0a\x01a\x38\x07\x12\x08\x0a\x01k\x12\x03<v>\x1a\x00\x22\x00";
    [json.into(), protobuf.into(), BASE64.encode(protobuf).into()]
}

const GENERATION: [Part; 2] = [METADATA, Part::Field("generation", 7)];

fn finalizer(index: usize) -> [Part<'static>; 2] {
    [METADATA, Part::Item("finalizers", 14, index)]
}

#[test]
fn every_encoding_reads_alike() {
    for sample in samples() {
        let object = Object::parse(&sample).unwrap();
        assert_eq!(object.kind().unwrap().unwrap(), "ConfigMap");
        assert_eq!(object.api_version().unwrap().unwrap(), "v1");
        assert_eq!(object.text(&NAME).unwrap().unwrap(), "a");
        assert_eq!(object.text(&data("k")).unwrap().unwrap(), "<v>");
        assert_eq!(object.integer(&GENERATION), Ok(Some(7)));
        assert_eq!(object.text(&label("absent")), Ok(None));
        assert!(object.text(&GENERATION).is_err());
    }
}

#[test]
fn undoing_edits_restores_the_bytes() {
    for sample in samples() {
        let mut object = Object::parse(&sample).unwrap();
        let long = "x".repeat(300);
        object.set_text(&data("k"), &long).unwrap();
        object.set_bytes(&data("b"), b"\xff\0").unwrap();
        object.set_text(&label("tier"), "web").unwrap();
        object.set_integer(&GENERATION, -1).unwrap();
        object.set_boolean(&[Part::Field("immutable", 4)], true).unwrap();

        let mut object = Object::parse(&object.encode()).unwrap();
        assert_eq!(object.text(&data("k")), Ok(Some(long)));
        assert_eq!(object.bytes(&data("b")), Ok(Some(b"\xff\0".into())));
        assert_eq!(object.text(&label("tier")), Ok(Some("web".into())));
        assert_eq!(object.integer(&GENERATION), Ok(Some(-1)));
        assert_eq!(object.boolean(&[Part::Field("immutable", 4)]), Ok(Some(true)));

        object.set_text(&data("k"), "<v>").unwrap();
        object.set_integer(&GENERATION, 7).unwrap();
        for path in [&data("b")[..], &label("tier"), &annotation("absent"), &[Part::Field("immutable", 4)]] {
            object.remove(path).unwrap();
        }
        assert_eq!(object.encode(), sample);
    }
}

#[test]
fn a_list_grows_only_at_its_end() {
    for sample in samples() {
        let mut object = Object::parse(&sample).unwrap();
        assert!(object.set_text(&finalizer(1), "second").is_err());
        object.set_text(&finalizer(0), "first").unwrap();
        object.set_text(&finalizer(1), "second").unwrap();
        object.remove(&finalizer(0)).unwrap();
        assert_eq!(object.text(&finalizer(0)), Ok(Some("second".into())));
        assert_eq!(object.text(&finalizer(1)), Ok(None));
    }
}

#[test]
fn a_truncated_object_is_an_error() {
    let [json, protobuf, _] = samples();
    for (sample, lengths) in [(&json, 0..json.len() - 1), (&protobuf, 22..protobuf.len() - 4)] {
        for length in lengths {
            assert!(Object::parse(&sample[..length]).and_then(|object| object.text(&data("k"))).is_err(), "{length}");
        }
    }
}
