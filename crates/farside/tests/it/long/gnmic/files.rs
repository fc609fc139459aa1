//! Public files of gnmic's users. They name real hosts, so none is run.

use std::process::Command;

use farside_sandbox::peer;

use crate::harness::FARSIDE;

#[test]
#[ignore = "needs gnmic's users' files"]
fn nine_in_ten_are_taken_unchanged() {
    let mut taken = 0;
    let mut refused = Vec::new();
    for folder in
        std::fs::read_dir(peer("gnmic-files").unwrap()).unwrap().map(|entry| entry.unwrap().path())
    {
        let Ok(text) = std::fs::read_to_string(folder.join("gnmic.yaml")) else { continue };
        let variables = text.split("${").skip(1).filter_map(|rest| rest.split_once('}'));
        let mut command = Command::new(FARSIDE);
        command.env_clear().envs(variables.map(|(name, _)| (name, "1"))).current_dir(&folder);
        let output =
            command.args(["collector", "--config", "gnmic.yaml", "--dry-run"]).output().unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        let needs_service = ["\"docker\"", "\"consul\"", "service-registration", "clustering"];
        if output.status.success() {
            taken += 1;
        } else if !needs_service.iter().any(|word| report.contains(word)) {
            refused.push(format!("{}: {report}", folder.file_name().unwrap().display()));
        }
    }
    println!("{taken} are taken, and {} refused:\n{}", refused.len(), refused.concat());
    assert!(taken >= 20 && taken >= 9 * refused.len());
}
