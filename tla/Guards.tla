------------------------------- MODULE Guards -------------------------------
(* A guard is a rule that the code keeps. `check` removes each in turn, to   *)
(* show that the model can fail, and that the rule is needed.                *)
CONSTANT Without

Guard(name) == Without # name
=============================================================================
