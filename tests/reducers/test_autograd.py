"""Gradients in a worker."""


def test_a_gradient_through_a_graph_that_was_not_sent_is_never_partial(notebook):
    notebook.run("""
        weight = torch.ones(1, requires_grad=True)
        doubled = weight * 2
        slope = lambda loss: torch.autograd.grad(loss.sum(), weight, retain_graph=True)[0].item()
        assert in_worker(lambda: (slope(weight * 3), doubled.item())) == (3, 2)
        def of_its_own():
            x = torch.ones(1, requires_grad=True)
            return torch.autograd.grad(x * doubled, x)[0].item()
        same_in_worker(of_its_own)
    """)
    error = notebook.fail("in_worker(lambda: slope(weight + doubled))")
    assert "torch.autograd.grad" in error and "autograd graph" in error


def test_inside_inference_mode_a_worker_can_still_turn_gradients_on(notebook):
    notebook.run("""
        def slope():
            was_on, x = torch.is_grad_enabled(), torch.ones(1, requires_grad=True)
            with torch.enable_grad():
                return was_on, torch.autograd.grad(x * 3, x)[0].item()
        with torch.inference_mode():
            assert in_worker(slope) == (False, 3)
    """)
