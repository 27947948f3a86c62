"""What a run can optimise, side by side: supervised learning, distillation, DPO, GRPO and enrolment."""
