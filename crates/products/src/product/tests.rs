use proptest::prelude::*;

use super::*;

fn component(name: &str, overrides: Value) -> Value {
    let mut component = json!({"name": name, "chart": {"name": "c", "version": "1.0.0"}});
    merge_values(&mut component, overrides);
    component
}

fn plan(product: Value, instance: Value, facts: Option<&Value>) -> Result<Vec<ComponentSpec>> {
    let settings = json!({"properties": {"mtu": {"type": "integer", "default": 1500}, "log": {"default": {}, "properties": {"on": {"default": true}}}}});
    let mut spec = json!({"name": "p", "version": "1.0.0", "components": [component("a", json!({}))], "settings": settings});
    merge_values(&mut spec, product);
    let mut instance_spec =
        json!({"product": "p", "version": "1.0.0", "registry": {"url": "oci://r.test:5000/p/"}});
    merge_values(&mut instance_spec, instance);
    let product = CompiledProduct::read(&Object::from_value(json!({"spec": spec})).unwrap())?;
    let instance_spec = serde_json::from_value(instance_spec).unwrap();
    product.resolve("i", "n", &instance_spec)?.components(facts)
}

#[test]
fn settings_sizes_images_and_facts_become_values() {
    let set = json!({"net.mtu": "settings.mtu", r"net.a\.b": "double(size.n) * 2.0", "image": "images.main", "log": "settings.log.on", "cni": "facts.cni", "none": "null"});
    let fields = json!({"images": {"main": "x/y:1"}, "values": {"net": {"fixed": 1}}, "set": set});
    let components = [component("data-plane", fields)];
    let product = json!({"components": components, "sizes": {"Small": {"n": 1}, "Large": {"n": 4}}, "defaultSize": "Small"});
    let found =
        plan(product.clone(), json!({"size": "Large"}), Some(&json!({"cni": ["OVN"]}))).unwrap();
    let image =
        json!({"name": "r.test:5000/p/x/y:1", "repository": "r.test:5000/p/x/y", "tag": "1"});
    let values = json!({"net": {"fixed": 1, "mtu": 1500, "a.b": 8}, "image": image, "log": true, "cni": ["OVN"]});
    assert_eq!(json!(found[0].values), values);
    assert_eq!(found[0].title, "DataPlane");
    assert!(!plan(product, json!({}), None).unwrap()[0].values.contains_key("cni"));
}

#[test]
fn each_error_names_its_field() {
    let rejects = |product, instance, expected: &str| {
        let message = plan(product, instance, None).unwrap_err().to_string();
        let is_masked = !message.contains("right-horse");
        assert!(message.contains(expected) && is_masked, "{expected}: {message}");
    };
    let product = |spec, expected| rejects(spec, json!({}), expected);
    product(json!({"version": "1"}), "spec.version");
    product(json!({"defaultSize": "Huge"}), "spec.defaultSize");
    product(json!({"settings": {"type": "thing"}}), "spec.settings");
    product(json!({"settings": {"$ref": "http://127.0.0.1:1/schema"}}), "spec.settings");

    let cycle = json!({"components": [component("a", json!({"dependsOn": ["b"]})), component("b", json!({"dependsOn": ["a"]}))]});
    product(cycle, "spec.components[0].dependsOn: it forms the cycle a -> b -> a");
    let with =
        |fields, expected| product(json!({"components": [component("a", fields)]}), expected);
    with(json!({"dependsOn": ["z"]}), "spec.components[0].dependsOn: there is no component \"z\"");
    with(json!({"set": {"a.b": "1 +"}}), "spec.components[0].set.a.b: it is not valid CEL");
    with(
        json!({"set": {"a": "settings.nope"}}),
        "spec.components[0].set.a: there is no field nope",
    );
    with(json!({"set": {"a[0]": "1"}}), "set a list as a whole");
    with(json!({"enabled": "1"}), "spec.components[0].enabled: it gives neither");
    with(json!({"title": "NodeLabeler"}), "spec.components[0].title");
    with(json!({"images": {"m": "no-tag"}}), "spec.components[0].images.m");
    with(json!({"chart": {"version": "1.x"}}), "spec.components[0].chart");
    with(json!({"dependson": []}), "dependson: a Product has no such field");

    let crd = |manifest, expected| product(json!({"crds": {"manifests": [manifest]}}), expected);
    let gateway = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "a.gateway.networking.k8s.io"}, "spec": {"versions": [{"name": "v1", "served": true}]}});
    let shared = json!([{"name": "G", "accepts": "^1", "crds": {"manifests": [gateway]}}]);
    crd(json!({"kind": "Pod"}), "spec.crds.manifests[0]: it must be a CRD");
    crd(gateway, "put them in sharedCrds");
    product(
        json!({"sharedCrds": shared}),
        "spec.sharedCrds[0].crds.manifests[0]: found no annotation",
    );

    let check = |check, expected| product(json!({"checks": [check]}), expected);
    check(json!({"probe": "Cpu"}), "spec.checks[0].minimum: this check needs it");
    check(json!({"probe": "Cpu", "minimum": "4 cores"}), "spec.checks[0].minimum");
    check(json!({"probe": "Vfio", "minimum": 1}), "spec.checks[0].minimum: this check has no use");
    check(json!({"probe": "Cni", "names": "1"}), "spec.checks[0].names: it must give a name");
    check(json!({"name": "x", "expression": "true"}), "spec.checks[0].needs");
    product(json!({"checks": [{"probe": "Vfio"}, {"probe": "Vfio"}]}), "spec.checks[1].name");

    let instance = |spec, expected| rejects(json!({}), spec, expected);
    instance(json!({"size": "Huge"}), "spec.size");
    instance(json!({"discovery": {"skip": ["Cpu"]}}), "spec.discovery.skip");
    instance(json!({"registry": {"url": "r.test"}}), "spec.registry.url");
    let settings = |settings, expected| instance(json!({"settings": settings}), expected);
    settings(json!({"mtu": "right-horse"}), "spec.settings.mtu: it is not of type \"integer\"");
    let misspelt = json!({"log": {"onn": true}});
    settings(misspelt, "spec.settings.log: Additional properties are not allowed ('onn'");
}

proptest! {
    /// Component `n` may depend on any later one, and the bits of `masks[n]` say on which.
    #[test]
    fn dependencies_pass_through_disabled_components(masks in prop::collection::vec((any::<u8>(), any::<bool>()), 1..8)) {
        let needs = |index: usize| (index + 1..masks.len()).filter(|other| masks[index].0 >> other & 1 == 1).collect::<Vec<_>>();
        let name = |index: usize| format!("p{index}");
        let components = (0..masks.len()).map(|index| component(&name(index), json!({"dependsOn": needs(index).into_iter().map(name).collect::<Vec<_>>(), "enabled": masks[index].1.to_string()})));
        let found = plan(json!({"components": components.collect::<Vec<_>>()}), json!({}), None).unwrap();
        prop_assert_eq!(found.len(), masks.iter().filter(|(_, is_on)| *is_on).count());
        for (position, spec) in found.iter().enumerate() {
            let mut pending = needs(spec.name[1..].parse().unwrap());
            let mut expected = BTreeSet::new();
            while let Some(next) = pending.pop() {
                if masks[next].1 { expected.insert(name(next)); } else { pending.extend(needs(next)) }
            }
            prop_assert!(expected.iter().all(|name| found[..position].iter().any(|earlier| earlier.name == *name)));
            prop_assert_eq!(&spec.depends_on, &expected.into_iter().collect::<Vec<_>>());
        }
    }
}
