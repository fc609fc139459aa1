use proptest::option::of as maybe;
use proptest::prelude::*;

use super::Version::*;
use super::*;

fn object(version: Version, mut body: Value) -> Value {
    drop_nulls(&mut body);
    ObjectRef::new(version.kind(), "core", "upf").manifest(body)
}

fn older() -> impl Strategy<Value = Value> {
    let capacity = maybe(
        (any::<i64>(), "[0-9]{1,3}G?")
            .prop_map(|(count, rate)| json!({"maxSessions": count, "maxUplinkThroughput": rate})),
    );
    let interfaces = maybe(prop::collection::vec(
        (".{1,5}", any::<u16>()).prop_map(|(name, vlan)| json!({"name": name, "vlanID": vlan})),
        0..3,
    ));
    let networks = maybe(any::<u32>().prop_map(|number| json!([{"name": "a", "bgp": {"routerID": "b", "autonomousSystem": number, "bgpNeighbors": []}}])));
    (capacity, interfaces, networks, maybe(".*"), maybe(0..9i64)).prop_map(|(capacity, interfaces, networks, note, seen)| {
        object(V1alpha1, json!({
            "metadata": {"annotations": note.map(|note| json!({"note": note}))},
            "spec": {"capacity": capacity, "interfaces": interfaces, "networkInstances": networks},
            "status": seen.map(|seen| json!({"observedGeneration": seen})),
        }))
    })
}

fn newer() -> impl Strategy<Value = Value> {
    (maybe(".*"), maybe("(Ready|Not Ready)"), maybe(".*")).prop_map(|(label, state, place)| {
        let local = state.as_ref().map(|_| json!([{"type": "Ready", "status": "True"}]));
        object(V1alpha2, json!({
            "spec": {"selector": label.map(|label| json!({"matchLabels": {"a": label}}))},
            "status": {"nfoNfDeploymentStatus": state, "deployedCluster": place, "localNfDeploymentStatus": local},
        }))
    })
}

proptest! {
    #[test]
    fn either_version_goes_there_and_back_unchanged(older in older(), newer in newer()) {
        for (original, there, back) in [(older, V1alpha2, V1alpha1), (newer, V1alpha1, V1alpha2)] {
            let converted = convert(original.clone(), there).unwrap();
            prop_assert_eq!(check(&converted), Ok(()));
            prop_assert_eq!(convert(converted, back).unwrap(), original);
        }
    }

    #[test]
    fn an_edit_through_one_version_keeps_the_fields_of_the_other(older in older(), newer in newer()) {
        let mut edited = convert(older.clone(), V1alpha2).unwrap();
        (edited["spec"], edited["status"]) = (newer["spec"].clone(), newer["status"].clone());
        let seen = convert(edited.clone(), V1alpha1).unwrap();
        prop_assert_eq!(&seen["spec"], &older["spec"]);
        prop_assert_eq!(convert(seen, V1alpha2).unwrap(), edited);
    }

    #[test]
    fn extracting_moves_every_removed_field(older in older()) {
        let (function, config) = extract(older.clone()).unwrap();
        prop_assert_eq!(&function["metadata"], &older["metadata"]);
        prop_assert_eq!(config.is_some(), older["spec"] != json!({}));
        if let Some(config) = config {
            prop_assert_eq!(&config["spec"]["configRefs"][0]["spec"], &older["spec"]);
            prop_assert_eq!(&function["spec"]["parametersRefs"][0]["name"], &config["metadata"]["name"]);
        }
    }
}

#[test]
fn a_damaged_annotation_is_named_and_kept_but_never_believed() {
    for text in ["{", "[]", r#"{"version":2}"#, r#"{"version":1,"spec":{"capacity":"much"}}"#] {
        let damaged =
            object(V1alpha2, json!({"metadata": {"annotations": {V1alpha1.annotation(): text}}}));
        assert!(check(&damaged).unwrap_err().message().contains("is damaged"));
        let converted = convert(damaged.clone(), V1alpha1).unwrap();
        assert_eq!(converted["spec"], Value::Null);
        assert_eq!(converted["metadata"], damaged["metadata"]);
    }
}

#[test]
fn a_full_or_deep_object_is_listed_in_part_and_that_part_is_never_stored() {
    for (bytes, is_cut) in [(MAX_ANNOTATION_BYTES - 1, false), (0, true)] {
        let metadata = json!({"annotations": {"a": "x".repeat(bytes)}});
        let spec = json!({"provider": "p", "selector": {}});
        let value = object(V1alpha2, json!({"metadata": metadata, "spec": spec}));
        let value = serve(&RawObject { value, is_cut }, V1alpha1).unwrap();
        assert_eq!(value["spec"], json!({"provider": "p"}));
        let stored = serve(&RawObject { value, is_cut: false }, V1alpha2);
        assert!(stored.unwrap_err().message().contains("change it as v1alpha2"));
    }
}

#[test]
fn too_much_for_an_annotation_is_refused_unless_the_hub_can_write_it_again() {
    let long = "x".repeat(MAX_ANNOTATION_BYTES);
    let older = object(V1alpha1, json!({"spec": {"interfaces": [{"name": long}]}}));
    assert!(convert(older.clone(), V1alpha2).unwrap_err().message().contains("--extract"));
    assert!(extract(older).unwrap().1.is_some());
    let copied = json!([{"type": "Ready", "status": "True", "message": long}]);
    let status = json!({"deployedCluster": "a", "localNfDeploymentStatus": copied});
    let newer = object(V1alpha2, json!({"status": status}));
    let back = convert(convert(newer, V1alpha1).unwrap(), V1alpha2).unwrap();
    assert_eq!(back["status"], json!({"deployedCluster": "a"}));
}

#[test]
fn a_root_cause_travels_in_the_annotation() {
    let newer = object(V1alpha2, json!({"status": {"rootCause": {"message": "a", "key": "b"}}}));
    let older = convert(newer.clone(), V1alpha1).unwrap();
    assert_eq!(older["status"], json!({}));
    assert_eq!(convert(older, V1alpha2).unwrap(), newer);
}
