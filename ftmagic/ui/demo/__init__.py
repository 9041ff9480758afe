"""The bundled example behind `ftmagic demo`."""
