use muster_core::model::spend::hourly_cost;

use crate::planner_tester::PlannerTester;

#[test]
fn a_public_address_is_priced_only_where_the_task_gets_one() {
    let cost_in = |pool: &str| {
        let prices = "[spend]\nprices = { vcpu = 0, memory_gb = 0, public_ip = 0.5 }";
        let mut tester = PlannerTester::new(&format!("{pool}\n{prices}"));
        tester.queue(1, "acme/widgets");
        let runner = tester.plan().launches.remove(0);
        hourly_cost(&tester.config, &runner)
    };
    assert_eq!(cost_in(""), 0.5);
    assert_eq!(cost_in("capacity_provider = 'instances'"), 0.0);
}
